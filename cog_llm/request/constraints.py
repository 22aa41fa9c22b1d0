"""Choosing the constraint that a request's regex, choices, schema and tools ask for."""

from ..structured_output.constraint import (
    Constraint,
    Function,
    hosted_constraint,
    json_constraint,
    regex_constraint,
)
from ..structured_output.patterns import choices_regex, plain_regex
from .inputs import Inputs


def constraint_of(
    inputs: Inputs, *, is_hosted: bool, takes_all: bool, calls_apart: bool = False
) -> Constraint | None:
    """Return what the reply is held to, if anything.

    An engine `takes_all` if it can be left to loosen a simplified schema as it needs to. With
    `calls_apart`, a call that is not forced is made outside the grammar.
    """
    if inputs.regex:
        return regex_constraint(plain_regex(inputs.regex))
    if inputs.choices:
        return regex_constraint(choices_regex(inputs.choices))
    schema = inputs.json_schema
    if is_hosted:  # the API forces calls itself
        return None if schema is None else hosted_constraint(schema)
    tools = inputs.tools
    if tools and tools.forced:
        schema = None
    elif schema is None:
        return None
    functions = []
    if tools and (tools.forced or not calls_apart):
        for name in tools.allowed:
            functions.append(Function(name, tools.parameters(name), tools.is_strict(name)))
    return json_constraint(schema, functions, portable=not takes_all)
