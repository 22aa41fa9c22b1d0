"""The model gets every part of a request, and the caller every part of a reply."""

import json
import random

import pytest

from cog_llm import errors
from cog_llm.request.messages import clean_messages
from cog_llm.request.tool_results import NO_RESULT
from cog_llm.server.anthropic.turns import as_chat
from cog_llm.server.responses.items import as_messages
from cog_llm.text import windows
from cog_llm.text.chat_template.turns import turn_end
from tests.support.families import FAMILIES, TIDE
from tests.support.formats import EOS, TextModel

from .test_formats import model_of
from .test_prompts import builder, user

HERMES = FAMILIES["hermes"].template
PLAIN = "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"


def calling(*ids, name="tide"):
    calls = [{"id": i, "function": {"name": name, "arguments": "{}"}} for i in ids]
    return {"role": "assistant", "tool_calls": calls}


def result(call_id, content=None, **more):
    return {"role": "tool", "tool_call_id": call_id, "content": content or call_id, **more}


def said(*messages):
    return [m["content"] for m in clean_messages([*messages]) if m["role"] != "assistant"]


def test_results_go_in_the_order_of_their_calls():
    assert said(calling("a", "b", "c"), *map(result, "cab")) == ["a", "b", "c"]
    assert said(calling("a"), calling("b"), result("b"), result("a")) == ["a", "b"]
    assert said(calling("a", "b"), result("b"), user("and"), result("a")) == ["a", "and", "b"]
    again = [calling("b", "a"), result("a"), result("b")]  # some servers number each turn's anew
    assert said(calling("a", "b"), result("b"), result("a"), *again) == [*"abba"]


def test_a_result_without_an_id_answers_the_call_that_is_left_or_has_its_name():
    assert said(calling("a", "b"), result(None, "second"), result("a")) == ["a", "second"]
    turn = calling("a")
    turn["tool_calls"] += calling("b", name="moon")["tool_calls"]
    assert said(turn, result(None, "M", name="moon"), result(None, "T")) == ["T", "M"]


def test_a_missing_result_does_not_shift_the_others():
    assert said(calling("a", "b", "c"), result("b")) == [NO_RESULT, "b"]
    assert said(calling("a", "b"), result("unknown"), result("b")) == ["unknown", "b"]


@pytest.mark.parametrize("name", FAMILIES)
def test_every_name_reaches_the_prompt(name):
    chat = [
        {"role": "system", "name": "Rules", "content": "Be brief."},
        user("One?") | {"name": "Ada"},
        user("Two?") | {"name": "Bea"},
        {"role": "assistant", "name": "Cyd", "content": "Three."},
        user("Four?"),
    ]
    text = model_of(name).prompt(chat)
    assert all(message["name"] in text for message in chat[:4])


def test_a_name_is_written_only_where_it_would_be_lost():
    named = [user("Hi") | {"name": "Ada"}]
    assert "user Ada: Hi<" in TextModel(PLAIN).prompt(named)
    assert "Ada Hi<" in TextModel(PLAIN.replace("m.role", "m.name")).prompt(named)
    model = TextModel(HERMES)
    plain = model.prompt([user("Hi"), calling("a"), result("a")])
    assert model.prompt([user("Hi"), calling("a"), result("a", name="tide")]) == plain


@pytest.mark.parametrize(
    ("cut", "marker"),
    [
        ("m.content.split('</think>')[-1]", "</think>"),
        ("m.content.split('[BEGIN FINAL RESPONSE]\\n')[-1]", "[BEGIN FINAL RESPONSE]"),
        ('m.content.replace("<answer>", "")', "<answer>"),
    ],
)
def test_a_past_answer_stays_whole_where_it_spells_a_marker_of_the_template(cut, marker):
    model = TextModel(PLAIN.replace("m.content", cut))
    answer = f"End it with {marker}\nand <|im_end|> too."
    for reasoning in ("", "<think>Hm.</think>\n\n"):
        chat = [user("How?"), {"role": "assistant", "content": reasoning + answer}, user("And?")]
        prompt = model.plan(messages=chat).prompt
        assert answer in prompt.text
        assert prompt.ids.count(EOS) == 3
        assert ("Hm." in prompt.text) == bool(reasoning and marker != "</think>")


SYSTEM = {"role": "system", "content": "M"}


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ({"prompt": "P", "system_prompt": "S", "prompt_template": "Q: {prompt}"}, "Q: S\n\nP"),
        ({"system_prompt": "S", "prompt_template": "Once"}, "S\n\nOnce"),
        ({"messages": [SYSTEM, user("P")], "system_prompt": "S"}, "S\n\nM|P|"),
        ({"messages": [user("P")]}, "D|P|"),
        ({"messages": [SYSTEM, user("P")]}, "M|P|"),
        ({"prompt": "P", "prompt_template": "Q: {prompt}"}, "Q: P"),
    ],
)
def test_only_the_deployments_system_prompt_yields(tokenizers, inputs, expected):
    template = "{% for m in messages %}{{ m.content }}|{% endfor %}"
    assert builder(tokenizers["byte-level"], template, system_prompt="D")(**inputs).text == expected


def test_a_model_without_a_chat_template_gets_the_system_prompt(tokenizers):
    build = builder(tokenizers["sentencepiece"], system_prompt="D")
    assert (build(prompt="P").text, build(prompt="P", system_prompt="S").text) == (
        "D\n\nP",
        "S\n\nP",
    )
    with pytest.raises(errors.PromptRequired):
        build(prompt="")


def test_a_chat_with_images_is_refused_if_the_engines_template_would_lose_a_part():
    model = TextModel(None)
    image = "data:image/png;base64,"
    assert model.plan(messages=[user("Hi")], image=image).prompt.messages
    with pytest.raises(errors.ChatTemplateError, match="would leave out a part"):
        model.plan(messages=[user("Hi") | {"name": "Ada"}], image=image)


@pytest.mark.parametrize("name", FAMILIES)
def test_no_markup_of_reasoning_or_a_call_is_taken_for_the_end_of_a_turn(name):
    model = model_of(name)
    end = turn_end(model.renderer, [])
    assert end is None or not any(
        end in text for text in model.renderer.format.special_tokens.placeholders
    )


def test_special_tokens_are_kept_on_request():
    model = TextModel(HERMES, ["<port>", "<level>", "<tool_call>"])
    written = "<port>Brést<level>4 <tool_call>"
    assert model.parse(written).text == "Brést4 "
    assert model.parse(written, skip_special_tokens=False).text == written
    assert model.parse(written, skip_special_tokens=False, stop="<level>").text == "<port>Brést"
    call = '<port><tool_call>{"name": "tide", "arguments": {}}</tool_call>'
    parsed = model.parse(call, skip_special_tokens=False, tools=TIDE)
    assert (parsed.text, len(parsed.calls)) == ("<port>", 1)


@pytest.mark.parametrize(
    "arguments",
    ['{"port": "<port>Brest<level>"}', '{"port": 0.12345678901234567890123}', '{"<port>": 1}'],
)
def test_a_call_has_every_value_as_it_was_written(arguments):
    model = TextModel(HERMES, ["<port>", "<level>"])
    written = f'<level><tool_call>{{"name": "tide", "arguments": {arguments}}}</tool_call>'
    parsed = model.parse(written, tools=TIDE)
    assert (parsed.text, [call.arguments for call in parsed.calls]) == ("", [arguments])


@pytest.mark.parametrize(
    ("content", "is_call"),
    [
        ('{"name": "tide", "arguments": {"port": "Brest"}, "day": 2}', False),
        ('{"name": "tide", "arguments": {}, "port": "Brest"}', False),
        ('{"name": "tide", "id": 7}', False),
        ('{"name": "tide", "arguments": {"port": "Brest", "port": "Dover"}}', False),
        ('{"name": "tide", "arguments": {"id": 7}, "id": "call_1", "type": "function"}', True),
    ],
)
def test_a_call_that_would_lose_a_value_comes_back_as_text(content, is_call):
    parameters = {"properties": {name: {} for name in ("port", "id", "type")}}
    tools = [{"function": {"name": "tide", "parameters": parameters}}]
    written = f"<tool_call>{content}</tool_call>"
    parsed = TextModel(HERMES).parse(written, tools=tools)
    assert (parsed.text, len(parsed.calls)) == (("", 1) if is_call else (written, 0))


def test_an_argument_that_is_written_twice_in_tags_comes_back_as_text():
    twice = "".join(f"<parameter=port>\n{port}\n</parameter>\n" for port in ("Brest", "Dover"))
    written = f"<tool_call>\n<function=tide>\n{twice}</function>\n</tool_call>"
    parsed = model_of("qwen-xml").parse(written, tools=TIDE)
    assert (parsed.text, parsed.calls) == (written, [])


PIECES = ["1, ", "a", " ", "\n", "é", "漢字", "🙂", "12", "the quick ", "</s>", "\t\r\n", "=="]


@pytest.mark.slow
def test_a_long_text_is_tokenised_in_windows_to_the_same_ids(tokenizer, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW", 512)
    monkeypatch.setattr(windows, "MARGIN", 48)
    rng = random.Random(5)
    for _ in range(30):
        runs = (rng.choice(PIECES) * rng.choice([1, 1, 2, 7, 90, 700]) for _ in range(30))
        text = "".join(runs)
        expected = tokenizer.backend.encode(text, add_special_tokens=False).ids
        assert windows.encode_with(tokenizer.backend, text) == expected, json.dumps(text)


@pytest.mark.parametrize("piece", PIECES[:-3])
def test_the_tokenizer_never_gets_much_of_a_long_text_at_once(tokenizers, monkeypatch, piece):
    sizes = []
    tokens = windows._tokens

    def noting(backend, text, start, end):
        sizes.append(end - start)
        return tokens(backend, text, start, end)

    monkeypatch.setattr(windows, "_tokens", noting)
    for name in ("byte-level", "byte-fallback"):
        tokenizers[name].encode(piece * (3 * windows.WINDOW // len(piece)))
    assert max(sizes) == windows.WINDOW


def test_the_reasoning_of_a_turn_is_copied_once_and_not_for_each_block():
    class Reasoning(str):
        copies = 0

        def __format__(self, spec):
            Reasoning.copies += 1
            return str(self)

    texts = [Reasoning(n) for n in range(50)]
    turn = {"role": "assistant", "content": [{"type": "thinking", "thinking": t} for t in texts]}
    items = [{"type": "reasoning", "content": [{"type": "text", "text": t}]} for t in texts]
    for chat in (as_chat("", [turn, user("Hi")])[0], as_messages(None, [], items)):
        assert chat[0]["reasoning_content"] == "\n\n".join(texts)
    assert Reasoning.copies == 0
