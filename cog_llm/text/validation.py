"""Validating a value against a stranger's schema, in bounded time and without the network."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from ..errors import SchemaViolated

_MAX_REFS_FOLLOWED = 100_000
_PATTERN_SECONDS = 0.1


def check_reply(text: str, kind: str, rule: str) -> None:
    """Grammars have gaps, such as control characters in bounded strings. None passes silently.

    https://github.com/mlc-ai/xgrammar/blob/main/cpp/json_schema_converter.cc
    """
    problem = _mismatch(text, rule) if kind == "regex" else _json_violation(text, json.loads(rule))
    if problem:
        noun = "regex or choices" if kind == "regex" else "schema"
        raise SchemaViolated(
            f"The engine's grammar let through a reply that breaks the {noun}: {problem}. Send "
            f"the request again, or simplify that part of the {noun}."
        )


def _mismatch(text: str, pattern: str) -> str | None:
    import regex

    with contextlib.suppress(TimeoutError, RecursionError):  # the grammar's verdict then stands
        if not regex.fullmatch(pattern, text, timeout=_PATTERN_SECONDS):
            return "it does not match"
    return None


def _json_violation(text: str, schema: dict[str, Any]) -> str | None:
    try:
        return violation(json.loads(text), schema)
    except (ValueError, RecursionError) as error:
        return f"it is not JSON ({error})"


def violation(value: object, schema: dict[str, Any]) -> str | None:
    import jsonschema
    import referencing
    import regex

    base, followed = jsonschema.Draft202012Validator, itertools.count()

    def follow(*arguments: Any) -> Any:
        if next(followed) > _MAX_REFS_FOLLOWED:
            raise RecursionError
        return base.VALIDATORS["$ref"](*arguments)

    def match(validator: Any, pattern: str, text: object, parent: Any) -> Iterator[Exception]:
        with contextlib.suppress(TimeoutError, regex.error):
            if isinstance(text, str) and not regex.search(pattern, text, timeout=_PATTERN_SECONDS):
                yield jsonschema.ValidationError("the text does not match its pattern")

    kind = jsonschema.validators.extend(base, {"$ref": follow, "pattern": match})  # type: ignore[no-untyped-call]
    try:
        error = next(kind(_tamed(schema), registry=referencing.Registry()).iter_errors(value), None)
    except Exception:  # noqa: BLE001 - whatever the schema made the validator do
        return "the schema cannot be applied to it"
    return error and f"at {error.json_path[:100]!r}, {error.message[:200]}"


def _tamed(node: Any) -> Any:
    """Without what would bring back the library's own patterns, which have no time limit."""
    if isinstance(node, list):
        return [_tamed(item) for item in node]
    if not isinstance(node, dict):
        return node
    dropped = {"$schema"}
    if "patternProperties" in node:
        dropped |= {"patternProperties", "additionalProperties", "unevaluatedProperties"}
    return {key: _tamed(item) for key, item in node.items() if key not in dropped}
