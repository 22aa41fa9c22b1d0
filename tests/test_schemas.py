"""What is taken as a schema, what other servers get of it, and how a reply is checked."""

import json

import jsonschema
import pytest

from cog_llm import errors
from cog_llm.request.constraints import constraint_of
from cog_llm.request.inputs import Inputs
from cog_llm.structured_output.schema_versions import subschemas

from .support.schemas import GENERATED

PORTABLE = {"$defs", "$ref", "anyOf", "enum", "type", "properties", "required"}
PORTABLE |= {"additionalProperties", "minProperties", "maxProperties", "pattern", "format"}
PORTABLE |= {"items", "prefixItems", "minItems", "maxItems", "minLength", "maxLength"}
PORTABLE |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}


def constraint(**inputs):
    return constraint_of(Inputs.parse(inputs), is_hosted=False, takes_all=False)


@pytest.mark.parametrize(("schema", "value"), GENERATED.values(), ids=GENERATED)
def test_other_servers_get_only_what_their_grammar_does_well(schema, value):
    sent = json.loads(constraint(json_schema=schema).grammar.text)
    for node in subschemas(sent):
        assert node.keys() <= PORTABLE
        assert sum(key in node for key in ("pattern", "format", "maxLength")) < 2
    needs_escapes = "\\t" in json.dumps(value)  # which XGrammar's patterns cannot say
    assert needs_escapes or jsonschema.Draft202012Validator(sent).is_valid(value)


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "nope"}, "nope"),
        ({"$ref": "https://example.com/schema"}, "does not lead"),
        ({"items": {"$ref": "#/$defs/missing"}}, "does not lead"),
        ({"anyOf": [{"$ref": "#"}]}, "back to itself"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "No value"),
        ({"pattern": "("}, "cannot be used"),
        ({"pattern": "(a{9999}){9999}"}, "too large"),
    ],
)
def test_a_schema_that_nothing_could_be_checked_against_is_refused(schema, named):
    with pytest.raises(errors.InvalidSchema, match=named):
        constraint(json_schema=schema)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1]),
        ({"not": {"type": "string"}}, 1, "a"),
        ({"allOf": [{"minimum": 1}, {"maximum": 2}]}, 2, 3),
        ({"oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]}, 4, 6),
        ({"if": {"minimum": 5}, "then": {"multipleOf": 5}}, 10, 6),
        ({"pattern": r"^(a)\1$"}, "aa", "ab"),
        ({"items": [{}], "unevaluatedItems": False}, [1], [1, 2]),
        ({"type": "array", "items": {"$recursiveRef": "#"}}, [[]], [1]),
        ({"dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
        ({"pattern": r"^\p{L}+$"}, "é", "1"),
        ({"properties": {"not": {"type": "null"}, "if": {}}}, {"not": None}, {"not": 1}),
        ({"const": {"$schema": "a"}}, {"$schema": "a"}, {}),
    ],
)
def test_what_a_grammar_leaves_out_is_taken_and_checked(schema, good, bad):
    held = constraint(json_schema=schema)
    held.check(json.dumps(good))
    with pytest.raises(errors.SchemaViolated):
        held.check(json.dumps(bad))


@pytest.mark.parametrize(
    "tags", [{"type": "array", "uniqueItems": True}, {"type": "list"}, {"$ref": "#/nowhere"}]
)
def test_only_a_strict_tool_can_refuse_a_request_or_its_call(tags):
    def forced(**more):
        function = {"name": "tag", "parameters": {"properties": {"tags": tags}}} | more
        return constraint(tools=[{"function": function}], tool_choice="required")

    call = '{"name": "tag", "arguments": {"tags": [1, 1]}}'
    forced().check(call)
    with pytest.raises((errors.InvalidSchema, errors.SchemaViolated), match=r"tool tag|non-unique"):
        forced(strict=True).check(call)
