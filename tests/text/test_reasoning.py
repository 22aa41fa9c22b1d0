import pytest

from cog_llm import errors
from tests.support.families import FAMILIES, TIDE, template
from tests.support.formats import TextModel

from .test_formats import BREST, call_for, model_of
from .test_prompts import user

OPENED = template(opening="<think>\n")
SWITCHED = template(opening="{% if enable_thinking is false %}<think></think>{% endif %}")


@pytest.fixture(scope="module")
def plain():
    return TextModel(None)


@pytest.fixture(scope="module")
def opened():
    return TextModel(OPENED)


@pytest.mark.parametrize(
    ("reply", "reasoning", "answer"),
    [
        ("<think>\nHm.\n\nSo.\n</think>\n\nFour.", "Hm.\n\nSo.", "Four."),
        ("\n<think>Hm.</think> Four. ", "Hm.", "Four. "),
        ("<think>Hm.</think>\n\n    indented", "Hm.", "    indented"),
        ("<think></think>", "", ""),
        ("<think>a <think> b</think>c </think>", "a <think> b", "c </think>"),
        (" Write <think>x</think>.", "", " Write <think>x</think>."),
        ("</think> is a tag", "", "</think> is a tag"),
        ("<thinking>", "", "<thinking>"),
        ("\n<thi", "", "\n<thi"),
        ("\n\n", "", "\n\n"),
        ("\n" * 40 + "<think>", "", "\n" * 40 + "<think>"),
    ],
)
def test_any_model_may_think_and_its_one_text_is_what_it_wrote(plain, reply, reasoning, answer):
    parsed = plain.parse(reply)
    assert (parsed.reasoning, parsed.answer, parsed.text) == (reasoning, answer, reply)


@pytest.mark.parametrize("again", ["", "<think>"])
def test_reasoning_that_the_prompt_opened_gets_its_tag(opened, again):
    parsed = opened.parse(again + "Hm.\n</think>\n\nFour metres.")
    assert parsed.whole == ("Hm.", "Four metres.", [])
    assert parsed.text == "<think>\nHm.\n</think>\n\nFour metres."


def test_reasoning_that_is_cut_off_is_closed_and_is_no_answer(opened):
    parsed = opened.parse("Hm, so </thi", ends=False)
    assert (parsed.reasoning, parsed.answer) == ("Hm, so </thi", "")
    assert parsed.text == "<think>\nHm, so </thi</think>"


def test_a_call_that_ends_unclosed_reasoning_counts_only_if_the_model_ends_there(opened):
    dover, brest = (call_for(FAMILIES["hermes"], port) for port in ("Dover", "Brest"))
    assert opened.parse(f"{dover} No. {brest}\n", tools=TIDE).calls == [BREST]
    assert opened.parse(f"{dover} No.", tools=TIDE).calls == []
    assert opened.parse(brest, tools=TIDE, ends=False).calls == []


def test_stops_apply_to_the_answer_alone(opened):
    parsed = opened.parse("Hm.\n\nSo.\n</think>\n\nFour.\n\nMore", stop=["\n\n"])
    assert parsed.whole == ("Hm.\n\nSo.", "Four.", [])


def test_content_does_not_open_reasoning_but_a_begun_reply_does(plain):
    assert plain.parse("Yes", prompt="What is <think>").whole == ("", "Yes", [])
    for begun, expected in [
        ("<think>Hm", ("so", "Yes")),
        ("Well", ("", "so</think>Yes")),
        ("Use <think>", ("", "so</think>Yes")),
    ]:
        chat = [user("Hi"), {"role": "assistant", "content": begun}]
        parsed = plain.parse("so</think>Yes", messages=chat, continue_final_message=True)
        assert (parsed.reasoning, parsed.answer) == expected


def test_a_special_token_opens_reasoning_anywhere():
    parsed = model_of("mistral-args").parse("One[THINK]Hm.[/THINK] two.")
    assert (parsed.whole, parsed.text) == (("Hm.", "One two.", []), "One<think>Hm.</think> two.")


def test_gpt_oss_may_speak_before_its_call():
    family = FAMILIES["gpt-oss"]
    preamble = "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
    for call in (
        family.call,
        " to=functions.tide<|channel|>commentary<|message|>" + BREST.arguments,
    ):
        reply = family.reasoning + preamble + call.replace("PORT", "Brest")
        assert model_of("gpt-oss").parse(reply, tools=TIDE).whole == ("Hm.", "Looking.", [BREST])


def test_tags_around_an_answer_go_only_after_reasoning():
    model = TextModel("{# <think></think> <response></response> #}" + template())
    assert model.parse("<think>Hm.</think><response>Four.</response>").answer == "Four."
    assert model.parse("<response>Four.</response>").answer == "<response>Four.</response>"


def test_a_raw_prompts_reply_is_untouched(opened):
    reply = "<think>a\n\nb</think>"
    assert opened.parse(reply, prompt_template="{prompt}", stop=["\n"]).whole == (
        "",
        "<think>a",
        [],
    )
    for name, value in [
        ("reasoning_effort", "low"),
        ("max_reasoning_tokens", 5),
        ("include_reasoning", False),
    ]:
        for raw in ({"prompt_template": "{prompt}"}, {"prompt": "", "prompt_ids": [5]}):
            with pytest.raises(errors.ChatTemplateError, match=f"{name} has no effect"):
                opened.plan(**raw, **{name: value})


def test_the_effort_reaches_the_template(caplog):
    model = TextModel(template(opening="effort={{ reasoning_effort }}"))
    assert model.prompt([user("Hi")], reasoning_effort="low").endswith("effort=low")
    assert not caplog.text
    TextModel(SWITCHED).plan(reasoning_effort="low")
    assert "reasoning_effort only turns thinking on" in caplog.text
    with pytest.raises(errors.InvalidArgument, match="medium"):
        model.plan(reasoning_effort="medum")


def test_an_effort_that_the_template_refuses_is_refused_with_those_it_takes():
    check = (
        "{% if reasoning_effort | default('low') != 'low' %}{{ raise_exception('No') }}{% endif %}"
    )
    model = TextModel(check + OPENED)
    with pytest.raises(errors.UnsupportedOption, match="one of: none, low"):
        model.plan(reasoning_effort="high")
    assert model.prompt([user("Hi")], reasoning_effort="none").endswith("</think>\n\n")


def test_none_turns_thinking_off_by_the_templates_switch_or_else_in_the_prompt(opened):
    switched = TextModel(SWITCHED)
    chat = [user("Hi")]
    assert switched.prompt(chat, reasoning_effort="none").endswith("assistant\n<think></think>")
    own = {"enable_thinking": True}
    assert switched.prompt(chat, reasoning_effort="none", chat_template_kwargs=own).endswith("t\n")
    assert opened.prompt(chat, reasoning_effort="none").endswith("<think>\n\n</think>\n\n")
    assert opened.parse("Four.", reasoning_effort="none").text == "Four."


def test_a_reply_that_is_cut_off_inside_a_header_shows_none_of_it():
    assert model_of("gpt-oss").parse("<|channel|>analysis", ends=False).text == ""
