"""Validating a reply against an untrusted schema or regex, in bounded time and offline."""

import re
import time
from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from typing import Any

import regex

from .schema_versions import Schema, rewritten, to_latest_draft

_MAX_SECONDS = 2.0  # of the processor's time, so that a busy machine fails no reply
_UNCHECKED = f"it could not be checked in {_MAX_SECONDS:g} s"


def regex_violation(text: str, pattern: str) -> str | None:
    """Say what is wrong with a text, unless the whole of it matches the pattern."""
    try:
        found = regex.fullmatch(pattern, text, timeout=_MAX_SECONDS, concurrent=True)
    except (TimeoutError, RecursionError):
        return _UNCHECKED
    return None if found else "it does not match"


def schema_violation(value: object, schema: Schema) -> str | None:
    """Say where and how a value breaks a schema, if it does."""
    import jsonschema
    import referencing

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
        """Replace key patterns with the keys that match, since jsonschema has no time limit."""
        patterns = node.get("patternProperties")
        if patterns:
            keys = set(_keys(value))
            node["patternProperties"] = {
                _pattern_for([key for key in keys if matches(wanted, key)], index): inner
                for index, (wanted, inner) in enumerate(patterns.items())
            }
        return node

    keywords: dict[str, Any] = {name: partial(timed, name) for name in base.VALIDATORS}
    keywords |= {"pattern": pattern, "multipleOf": multiple}
    validator_class = jsonschema.validators.extend(base, keywords)  # type: ignore[no-untyped-call]
    try:
        validator = validator_class(
            rewritten(to_latest_draft(schema), spell_out), registry=referencing.Registry()
        )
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
    """Yield the keys of every object in a JSON value."""
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _keys(item)


def _pattern_for(keys: list[str], index: int) -> str:
    """Write a pattern for just these keys. Its comment keeps two with the same keys apart."""
    choice = "|".join(map(re.escape, keys)) if keys else "(?!)"
    return rf"(?#{index})\A(?:{choice})\Z"
