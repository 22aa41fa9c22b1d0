"""Every family's replies are split rightly, however they are cut into tokens."""

import json
import random
from functools import cache

import pytest

from cog_llm.text.output_processor import OutputProcessor
from cog_llm.text.tool_calls import STREAMS_FROM, ToolCall
from tests.support.families import ARGUMENTS, FAMILIES, OBJECT, PARAMETERS, TIDE, template
from tests.support.formats import Parsed, TextModel

BREST = ToolCall("tide", ARGUMENTS.replace("PORT", "Brest"))
FILE = 'def f(x):\n    return "<b>" + x[0] \\ 2  # 🦜 {é}\n\n' * 12


@cache
def model_of(name, with_specials=True):
    return TextModel(FAMILIES[name].template, FAMILIES[name].tokens if with_specials else ())


@pytest.fixture(params=FAMILIES)
def name(request):
    return request.param


@pytest.fixture
def family(name):
    return FAMILIES[name]


@pytest.fixture
def model(name):
    return model_of(name)


def call_for(family, port):
    return family.call.replace("PORT", json.dumps(port)[1:-1] if family.escapes else port)


@pytest.mark.parametrize("with_specials", [True, False])
def test_the_format_is_found_and_a_call_or_an_answer_follows_reasoning(name, family, with_specials):
    model = model_of(name, with_specials)
    assert str(model.renderer.format).startswith(f"tool calls: {family.format};")
    called = model.parse(family.reasoning + call_for(family, "Brest"), tools=TIDE)
    assert called.whole == ("Hm.", "", [BREST])
    for tools in (TIDE, []):
        answered = model.parse(family.reasoning + family.answer, tools=tools)
        assert answered.whole == ("Hm.", "Four metres.", [])
        assert "".join(answered.text.split()) == "<think>Hm.</think>Fourmetres."


def test_a_closing_tag_that_the_template_puts_before_calls_is_no_part_of_them():
    source = template(f"<tool_call>{OBJECT}</tool_call>", before="</think>", opening="<think>")
    reply = f"Hm.</think>{call_for(FAMILIES['hermes'], 'Brest')}"
    assert TextModel(source).parse(reply, tools=TIDE).whole == ("Hm.", "", [BREST])


def test_a_call_that_was_only_considered_is_not_made(model, family):
    reasoning = family.reasoning.replace("Hm.", f"Maybe {call_for(family, 'Dover')} No.")
    for parallel in (True, False):
        reply = reasoning + call_for(family, "Brest")
        assert model.parse(reply, tools=TIDE, parallel_tool_calls=parallel).calls == [BREST]


def test_our_own_rendering_of_two_calls_reads_back(model, family):
    calls = [BREST, ToolCall("tide", "{}")]
    chat = [{"role": "user", "content": "Hi"}]
    chat.append({"role": "assistant", "tool_calls": [call.as_openai() for call in calls]})
    prompt = model.prompt(chat, tools=TIDE, add_generation_prompt=False)
    written = prompt.rpartition("<|im_start|>assistant\n")[2]
    assert model.parse(family.reasoning + written, tools=TIDE).whole == ("Hm.", "", calls)


@pytest.mark.parametrize("port", ["", " 7 ", "0042", "null", "true", '{"a": 1}', "\n\tx\n", FILE])
def test_a_string_comes_through_exactly(model, family, port):
    (call,) = model.parse(family.reasoning + call_for(family, port), tools=TIDE).calls
    assert call.arguments == json.dumps(
        json.loads(BREST.arguments) | {"port": port}, ensure_ascii=False
    )


def test_long_arguments_stream_as_they_are_written(model, family):
    ids = model.ids(family.reasoning + call_for(family, FILE))
    half = model.parse(ids[: len(ids) // 2], tools=TIDE, ends=False)
    assert len(half.deltas) > 20
    whole = model.parse(ids, tools=TIDE)
    (call,) = whole.calls
    sent = "".join(delta.arguments for delta in whole.deltas)
    assert {(delta.id, delta.name) for delta in whole.deltas} == {(call.id, "tide")}
    assert call.arguments.startswith(sent)
    assert 0 < len(call.arguments) - len(sent) < STREAMS_FROM


def test_a_strict_call_waits_to_be_validated(model, family):
    def strict(limit):
        properties = PARAMETERS["properties"] | {"port": {"type": "string", "maxLength": limit}}
        return [
            {"function": {"name": "tide", "strict": True, "parameters": {"properties": properties}}}
        ]

    reply = family.reasoning + call_for(family, FILE)
    fits, too_long = (model.parse(reply, tools=strict(limit)) for limit in (9999, 9))
    assert (len(fits.calls), fits.deltas, too_long.calls, too_long.deltas) == (1, [], [], [])
    assert "def f(x)" in too_long.answer


def test_a_call_that_is_cut_off_or_unknown_comes_back_as_text(model, family):
    call = call_for(family, "Brest").lstrip()
    shown = call.removeprefix("<|python_tag|>")
    unknown = model.parse(family.reasoning + call.replace("tide", "moon"), tools=TIDE)
    assert unknown.calls == []
    assert unknown.answer.endswith(shown.replace("tide", "moon"))
    for cut in (call[: call.index(word)] for word in ("rest", "days", "units")):
        assert model.parse(family.reasoning + cut, tools=TIDE, ends=False).whole == ("Hm.", cut, [])


@pytest.mark.parametrize("name", ["hermes", "glm", "mistral-args", "kimi", "gemma-4", "cohere"])
def test_a_marker_that_is_only_spelt_out_stays_text(model, family):
    spelt = family.reasoning + call_for(family, "Brest")
    spelt = spelt if family.reasoning[:7] in family.specials else call_for(family, "Brest")
    ids = [token_id for char in spelt for token_id in model.ids(char)]
    assert model.parse(ids, tools=TIDE).whole == ("", spelt, [])


def in_pieces(model, text, rng):
    """Parse a text that is cut anywhere but inside a special token."""
    reply = OutputProcessor(model.plan(tools=TIDE, stop=["STOP"]).new_reply.args[0])
    text = model.renderer.format.special_tokens.to_placeholders(text)
    while text and not reply.finish_reason:
        size = rng.choice([1, 1, 2, 3, 7, 40]) if rng else len(text)
        reply.feed_text(text[:size])
        text = text[size:]
    if not reply.finish_reason:
        reply.finish("length")
    return Parsed(reply.parts)


@pytest.mark.parametrize("with_specials", [True, False])
def test_chunking_never_changes_the_result(name, family, with_specials):
    model = model_of(name, with_specials)
    rng = random.Random(name)
    whole = [family.reasoning, family.answer, call_for(family, "Brest"), call_for(family, "x" * 70)]
    junk = [*family.tokens, *'<>[]{}",\\ \n', "\n\n", "a", "tide", "STOP", "</think>"]
    for _ in range(80):
        parts = []
        for text in rng.choices(whole, k=rng.randint(1, 3)):
            start, end = sorted(rng.randrange(len(text) + 1) for _ in range(2))
            damaged = text[:start] + rng.choice(junk) + text[rng.choice([start, end]) :]
            parts += [
                rng.choice([text, text, text[:end], damaged]),
                *rng.choices(junk, k=rng.randrange(2)),
            ]
        text = "".join(parts)
        once = in_pieces(model, text, None)
        cut = in_pieces(model, text, rng)
        assert (cut.whole, cut.text) == (once.whole, once.text), text
        cut.text.encode()  # no placeholder is left in it
        for call in cut.calls:
            assert isinstance(json.loads(call.arguments), dict)
        for broken in {delta.id for delta in cut.deltas} - {call.id for call in cut.calls}:
            with pytest.raises(json.JSONDecodeError):
                json.loads("".join(delta.arguments for delta in cut.deltas if delta.id == broken))


def test_no_marker_leaks_and_no_word_is_lost(model, family):
    rng = random.Random(4)
    words = ["to", "tide", "[1]", "{x}", "a < b", "<b>", "\n", "\n\n", "🦜", '"', "call:", "final"]
    for _ in range(60):
        reasoning, answer = (" ".join(["So", *rng.choices(words, k=6), "."]) for _ in range(2))
        reply = family.reasoning.replace("Hm.", reasoning) + family.answer.replace(
            "Four metres.", answer
        )
        calls = []
        if rng.random() < 0.5 and model.renderer.format.readers[0].anywhere:
            reply += call_for(family, "Brest")
            calls.append(BREST)
        assert model.parse(reply, tools=TIDE).whole == (reasoning, answer, calls)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "integer"}, "7.0", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "1e3", 1000.0),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': None}", {"a": None}),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "1.5", "1.5"),
        ({"$ref": "#/$defs/zip"}, "75001", "75001"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({}, "[1]", [1]),
        ({}, "007", "007"),
        ({"type": "string"}, "a\n</parameter>\nb", "a\n</parameter>\nb"),
        ({"$ref": "#/properties/x", "type": 3, "anyOf": 1}, "a", "a"),
    ],
)
def test_a_value_between_tags_is_typed_by_the_tools_schema(schema, written, value):
    parameters = {"properties": {"x": schema}, "$defs": {"zip": {"type": "string"}}}
    reply = f"<tool_call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>"
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    (call,) = model_of("qwen-xml").parse(reply, tools=tools).calls
    assert call.arguments == json.dumps({"x": value})


def test_a_forgotten_closing_tag_does_not_swallow_the_next_argument():
    reply = FAMILIES["qwen-xml"].call.replace("PORT\n</parameter>", "Brest")
    assert model_of("qwen-xml").parse(reply, tools=TIDE).whole == ("", "", [BREST])


def test_tools_in_a_format_that_is_not_known_get_a_warning(caplog):
    for unknown in (template("{{ n }} wants {{ a.values() | join(' and ') }}"), template()):
        caplog.clear()
        model = TextModel(unknown)
        assert str(model.renderer.format).startswith("tool calls: unknown")
        model.plan(tools=TIDE, tool_choice="required")
        assert not caplog.text
        model.plan(tools=TIDE)
        assert "format for tool calls is not known" in caplog.text


def test_a_later_call_of_a_list_that_breaks_is_text_and_the_first_stands():
    first = call_for(FAMILIES["mistral-list"], "Brest")[:-1]
    rest = ', {"name": "tide", "argu'
    parsed = model_of("mistral-list").parse(first + rest, tools=TIDE, ends=False)
    assert parsed.whole == ("", rest, [BREST])
    assert model_of("mistral-list").parse(first + ",]", tools=TIDE).whole == ("", "", [BREST])
