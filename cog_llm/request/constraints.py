"""What a reply is held to: the grammar that its engine gets, and the check once it has ended."""

import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from ..errors import InvalidSchema, LimitExceeded
from ..structured_output.patterns import choices_regex, plain_regex
from ..structured_output.portable import portable
from ..structured_output.schema_versions import Schema, modern
from ..structured_output.schemas import ANY_OBJECT, Grammar, as_text, check_valid
from ..structured_output.simplifying import simplified
from ..structured_output.validation import check_reply, json_problem, mismatch, violation
from ..system.log import logger
from .inputs import Inputs
from .tools import Tools


@dataclass(frozen=True, slots=True)
class Constraint:
    grammar: Grammar
    problem: Callable[[str], str | None]

    def check(self, text: str) -> None:
        is_regex = self.grammar.kind == "regex"
        check_reply(self.problem(text), "regex or choices" if is_regex else "schema")


def constraint_of(
    inputs: Inputs, *, is_hosted: bool, takes_all: bool, calls_apart: bool = False
) -> Constraint | None:
    """An engine `takes_all` if it can be left to loosen a simplified schema as it needs to.

    With `calls_apart`, a call that is not forced is made outside the grammar.
    """
    if inputs.regex or inputs.choices:
        pattern = plain_regex(inputs.regex) if inputs.regex else choices_regex(inputs.choices)
        return Constraint(Grammar("regex", pattern), partial(mismatch, pattern=pattern))
    content = inputs.json_schema
    tools = inputs.tools
    calls: dict[str, Schema] = {}
    if is_hosted:  # the API forces calls itself, and judges what it can enforce
        if content is None:
            return None
        text = check_valid(content)
    else:
        content = None if tools and tools.forced else content
        if content is None and not (tools and tools.forced):
            return None
        ways = []
        in_grammar = tools.allowed if tools and (tools.forced or not calls_apart) else ()
        for index, name in enumerate(in_grammar):
            assert tools
            arguments, calls[name] = _arguments(tools, name, f"tool{index}_")
            ways.append(_call(name, arguments))
        ways += [] if content is None else [_simplified(check_valid(content), "d")]
        text = as_text(_joined(ways) if takes_all else portable(_joined(ways)))
    text = sys.intern(text)  # a thousand prompts may share it
    judge = partial(_violation, content, calls)
    return Constraint(Grammar("json_schema", text), partial(json_problem, judge=judge))


@lru_cache(maxsize=256)
def _simplified(text: str, prefix: str) -> Schema:
    return simplified(modern(json.loads(text)), prefix)


def _arguments(tools: Tools, name: str, prefix: str) -> tuple[Schema, Schema]:
    """The schema for the grammar, and the one for the check.

    A tool that is not strict is held only to what its grammar can say, and refuses no request.
    """
    given = tools.parameters(name)
    is_strict = tools.functions[name].get("strict")
    try:
        simple = _simplified(check_valid(given), prefix)
    except (InvalidSchema, LimitExceeded) as error:
        if is_strict:
            raise type(error)(f"In the tool {name}: {error.detail}", error.param) from None
        logger.warning("The arguments of the tool %s are not constrained. %s", name, error.detail)
        simple = simplified(ANY_OBJECT)
    return simple, given if is_strict else simple


def _call(name: str, arguments: Schema) -> Schema:
    inner = {key: value for key, value in arguments.items() if key != "$defs"}
    return {
        "type": "object",
        "properties": {"name": {"enum": [name]}, "arguments": inner},
        "required": ["name", "arguments"],
        "$defs": arguments.get("$defs", {}),
    }


def _joined(ways: list[Schema]) -> Schema:
    definitions = {name: node for way in ways for name, node in way.get("$defs", {}).items()}
    bare = [{key: value for key, value in way.items() if key != "$defs"} for way in ways]
    return ({"anyOf": bare} if bare[1:] else bare[0]) | (
        {"$defs": definitions} if definitions else {}
    )


def _violation(content: Schema | None, calls: Mapping[str, Schema], value: Any) -> str | None:
    is_call = isinstance(value, dict) and value.keys() == {"name", "arguments"}
    if is_call and isinstance(value["name"], str) and value["name"] in calls:
        return violation(value["arguments"], calls[value["name"]])
    return "it is not a call of one of the tools" if content is None else violation(value, content)
