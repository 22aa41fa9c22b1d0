"""What a reply is held to: the grammar that its engine gets, and the check once it has ended."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

from ..errors import InvalidSchema, LimitExceeded, SchemaViolated
from ..system.log import logger
from .portable import to_portable
from .schema_versions import Schema, to_latest_draft
from .schemas import ANY_OBJECT, Grammar, as_text, check_valid
from .simplifying import simplify, without_definitions
from .validation import regex_violation, schema_violation


@dataclass(frozen=True, slots=True)
class Constraint:
    """A grammar for the engine, and a check for the rules that the grammar leaves out."""

    grammar: Grammar
    problem: Callable[[str], str | None]  # says how a reply breaks it, if it does

    def check(self, text: str) -> None:
        """Raise `SchemaViolated` if a finished reply breaks it."""
        problem = self.problem(text)
        if problem:
            noun = "regex or choices" if self.grammar.kind == "regex" else "schema"
            raise SchemaViolated(
                f"The reply breaks the {noun} where the engine's grammar does not enforce it: "
                f"{problem}. Send the request again, state that rule in the prompt, or simplify it."
            )


class Function(NamedTuple):
    """A tool that a reply may call under the grammar."""

    name: str
    parameters: Schema
    is_strict: bool


def regex_constraint(pattern: str) -> Constraint:
    return Constraint(Grammar("regex", pattern), partial(regex_violation, pattern=pattern))


def hosted_constraint(schema: Schema) -> Constraint:
    """Hold a reply to a schema that is sent as it is, for a hosted API to judge."""
    return _constraint(check_valid(schema), schema, {})


def json_constraint(
    schema: Schema | None, functions: Sequence[Function], *, portable: bool
) -> Constraint:
    """Hold a reply to be a value of the schema, or a call of one of the functions."""
    alternatives = []
    checked: dict[str, Schema] = {}
    for index, function in enumerate(functions):
        arguments = _simplify_arguments(function, f"tool{index}_")
        alternatives.append(_call_schema(function.name, arguments))
        # A tool that is not strict is held only to what its grammar can say.
        checked[function.name] = function.parameters if function.is_strict else arguments
    if schema is not None:
        alternatives.append(_simplify_text(check_valid(schema), "d"))
    union = _union(alternatives)
    return _constraint(as_text(to_portable(union) if portable else union), schema, checked)


def _constraint(text: str, schema: Schema | None, calls: Mapping[str, Schema]) -> Constraint:
    grammar = Grammar("json_schema", sys.intern(text))  # a thousand prompts may share the text
    return Constraint(grammar, partial(_json_violation, schema=schema, calls=calls))


@lru_cache(maxsize=256)
def _simplify_text(text: str, prefix: str) -> Schema:
    return simplify(to_latest_draft(json.loads(text)), prefix)


def _simplify_arguments(function: Function, prefix: str) -> Schema:
    """Simplify a tool's schema. A bad one refuses the request only if the tool is strict."""
    name = function.name
    try:
        return _simplify_text(check_valid(function.parameters), prefix)
    except (InvalidSchema, LimitExceeded) as error:
        if function.is_strict:
            raise type(error)(f"In the tool {name}: {error.detail}", error.param) from None
        logger.warning("The arguments of the tool %s are not constrained. %s", name, error.detail)
        return simplify(ANY_OBJECT)


def _call_schema(name: str, arguments: Schema) -> Schema:
    return {
        "type": "object",
        "properties": {"name": {"enum": [name]}, "arguments": without_definitions(arguments)},
        "required": ["name", "arguments"],
        "$defs": arguments.get("$defs", {}),
    }


def _union(schemas: list[Schema]) -> Schema:
    """Join simplified schemas whose `$defs` have distinct names."""
    alternatives = [without_definitions(schema) for schema in schemas]
    union = {"anyOf": alternatives} if len(alternatives) > 1 else alternatives[0]
    definitions: dict[str, Schema] = {}
    for schema in schemas:
        definitions |= schema.get("$defs", {})
    return union | {"$defs": definitions} if definitions else union


def _json_violation(text: str, schema: Schema | None, calls: Mapping[str, Schema]) -> str | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        return f"it is not JSON ({error})"
    is_call = isinstance(value, dict) and value.keys() == {"name", "arguments"}
    if is_call and isinstance(value["name"], str) and value["name"] in calls:
        return schema_violation(value["arguments"], calls[value["name"]])
    if schema is None:
        return "it is not a call of one of the tools"
    return schema_violation(value, schema)
