"""Validating a value against a stranger's schema, in bounded time and without the network."""

import json
import re
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from typing import Any

from ..errors import SchemaViolated
from .schema_versions import Schema, modern, rewritten

_MAX_SECONDS = 2.0  # of the processor's time, so that a busy machine fails no reply
_UNCHECKED = f"it could not be checked in {_MAX_SECONDS:g} s"


def check_reply(problem: str | None, noun: str) -> None:
    """A grammar leaves some rules out, and has gaps besides. No broken reply passes silently."""
    if problem:
        raise SchemaViolated(
            f"The reply breaks the {noun} where the engine's grammar does not enforce it: "
            f"{problem}. Send the request again, state that rule in the prompt, or simplify it."
        )


def mismatch(text: str, pattern: str) -> str | None:
    import regex

    try:
        found = regex.fullmatch(pattern, text, timeout=_MAX_SECONDS, concurrent=True)
    except (TimeoutError, RecursionError):
        return _UNCHECKED
    return None if found else "it does not match"


def json_problem(text: str, judge: Callable[[Any], str | None]) -> str | None:
    try:
        return judge(json.loads(text))
    except (ValueError, RecursionError) as error:
        return f"it is not JSON ({error})"


def violation(value: object, schema: Schema) -> str | None:
    import jsonschema
    import referencing
    import regex

    base = jsonschema.Draft202012Validator
    deadline = time.thread_time() + _MAX_SECONDS

    def seconds_left() -> float:
        seconds = deadline - time.thread_time()
        if seconds <= 0:
            raise TimeoutError
        return seconds

    def matches(pattern: str, text: str) -> bool:
        return bool(regex.search(pattern, text, timeout=seconds_left(), concurrent=True))

    def timed(keyword: str, *arguments: Any) -> Any:
        seconds_left()
        return base.VALIDATORS[keyword](*arguments)

    def pattern(validator: Any, wanted: str, text: object, parent: Any) -> Iterator[Exception]:
        if isinstance(text, str) and not matches(wanted, text):
            yield jsonschema.ValidationError("the text does not match its pattern")

    def multiple(validator: Any, step: float, number: Any, parent: Any) -> Iterator[Exception]:
        # As they are written: in binary, 0.07 is no multiple of 0.01.
        if validator.is_type(number, "number") and Fraction(str(number)) % Fraction(str(step)):
            yield jsonschema.ValidationError(f"{number} is not a multiple of {step}")

    def spell_out(node: Schema) -> Schema:
        """The library matches keys with no time limit, so it gets the keys that do match."""
        patterns = node.get("patternProperties")
        if patterns:
            keys = set(_keys(value))
            node["patternProperties"] = {
                _only([key for key in keys if matches(wanted, key)], place): inner
                for place, (wanted, inner) in enumerate(patterns.items())
            }
        return node

    keywords: dict[str, Any] = {name: partial(timed, name) for name in base.VALIDATORS}
    keywords |= {"pattern": pattern, "multipleOf": multiple}
    kind = jsonschema.validators.extend(base, keywords)  # type: ignore[no-untyped-call]
    try:
        validator = kind(rewritten(modern(schema), spell_out), registry=referencing.Registry())
        error = next(validator.iter_errors(value), None)
        if error is None:
            return None
        error = jsonschema.exceptions.best_match([error])
    except TimeoutError:
        return _UNCHECKED
    except Exception:  # noqa: BLE001 - whatever the schema made the validator do
        return "the schema cannot be applied to it"
    message = error.message if len(error.message) < 200 else f"...{error.message[-200:]}"
    return f"at {error.json_path[:100]!r}, {message}"


def _keys(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _keys(item)


def _only(keys: list[str], place: int) -> str:
    """The comment keeps two patterns with the same keys apart."""
    return rf"(?#{place})\A(?:{'|'.join(map(re.escape, keys)) if keys else '(?!)'})\Z"
