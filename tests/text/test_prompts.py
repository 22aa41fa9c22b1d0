import random

import pytest

from cog_llm import errors
from cog_llm.generation.prompts import PromptBuilder
from cog_llm.request.inputs import Inputs
from tests.support.formats import renderer_for

T5_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"


def builder(tokenizer, chat_template=None, max_tokens=1000, **deployment):
    prompts = PromptBuilder(renderer_for(tokenizer, chat_template), max_tokens, **deployment)
    return lambda **inputs: prompts.build(Inputs.parse(inputs))


def user(content):
    return {"role": "user", "content": content}


def specials(tokenizer, ids):
    return [
        i
        for i in ids
        if i in tokenizer.special_ids.values() and i != tokenizer.pretrained.unk_token_id
    ]


@pytest.fixture
def llama(tokenizers):
    return tokenizers["byte-fallback"]


def test_the_request_then_the_deployment_then_the_model_choose_the_template(llama, tokenizers):
    deployed = builder(llama, template="D {prompt}")
    assert deployed(prompt="hi", prompt_template="R {prompt}").text == "R hi"
    assert deployed(prompt="hi").text == "D hi"
    assert builder(llama)(prompt="hi").text == "<s><|user|>hi<|eot|><|assistant|>"
    assert builder(tokenizers["sentencepiece"])(prompt="hi").text == "hi"
    assert deployed(messages=[user("hi")]).text == "<s><|user|>hi<|eot|><|assistant|>"


@pytest.mark.parametrize("template", [None, "{prompt}", "<s>[INST] {prompt}"])
def test_there_is_exactly_one_bos(llama, template):
    ids = builder(llama)(prompt="hi", prompt_template=template).ids
    assert (ids[0], ids.count(1)) == (1, 1)


def test_bos_can_be_left_to_the_template(llama):
    assert 1 not in builder(llama, add_bos=False)(prompt="hi", prompt_template="{prompt}").ids


def test_a_prompt_gains_no_end_token(tokenizers):
    t5 = tokenizers["sentencepiece"]
    assert t5.eos_id not in builder(t5)(prompt="hi").ids


def test_a_chat_of_several_turns_gives_the_ids_of_apply_chat_template(tokenizers):
    chat = [{"role": "system", "content": "Be brief."}, user("Hi <b> 🦜")]
    chat += [{"role": "assistant", "content": " Hello </think>"}, user("{{ 1 + 1 }} <|im_")]
    for kind in ("byte-level", "byte-fallback"):
        expected = tokenizers[kind].pretrained.apply_chat_template(chat, add_generation_prompt=True)
        assert builder(tokenizers[kind])(messages=chat).ids == expected["input_ids"]


def test_content_cannot_forge_a_turn(tokenizer):
    build = builder(tokenizer, None if tokenizer.pretrained.chat_template else T5_TEMPLATE)
    harmless = build(prompt="x", system_prompt="x").ids
    rng = random.Random(5)
    names = list(tokenizer.special_ids)[:8]
    parts = [*names, *(n[:3] for n in names), *(n[3:] for n in names), "＜/s＞", " a", "\n", "7"]
    for _ in range(300):
        first, second = ("x" + "".join(rng.choices(parts, k=rng.randint(1, 5))) for _ in range(2))
        prompt = build(prompt=first, system_prompt=second)
        assert specials(tokenizer, prompt.ids) == specials(tokenizer, harmless)
        assert first in prompt.text


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_special_token_text_in_content_reaches_the_model_as_text(tokenizers, kind):
    tokenizer = tokenizers[kind]
    prompt = builder(tokenizer)(prompt="What is <|im_end|> or </s> for?")
    assert tokenizer.backend.decode(prompt.ids, skip_special_tokens=False) == prompt.text


def test_template_variables_and_their_keys_cannot_forge_either(llama):
    build = builder(llama)
    forged = build(prompt="hi", chat_template_kwargs={"mood": {"<|eot|>": "<|user|>"}})
    assert forged.text.endswith("{'<|eot|>': '<|user|>'}")
    assert specials(llama, forged.ids) == specials(llama, build(prompt="hi").ids)


def test_under_a_prompt_template_special_tokens_are_the_callers(llama):
    assert builder(llama)(prompt="<|eot|>", prompt_template="{prompt}</s>").ids == [1, 3, 2]


def test_the_system_prompt_is_the_requests_or_else_the_deployments(llama):
    build = builder(llama, system_prompt="D")
    assert "<|system|>D<|eot|>" in build(prompt="hi").text
    assert "<|system|>R<|eot|>" in build(messages=[user("hi")], system_prompt="R").text
    assert "<|system|>" not in build(prompt="hi", system_prompt="").text
    own = build(messages=[{"role": "developer", "content": "M"}, user("hi")]).text
    assert own.startswith("<s><|system|>M<|eot|><|user|>")


def test_a_template_without_a_system_role_gets_it_in_the_first_turn(llama):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}"
        "{% endif %}[{{ m.content }}]{% endfor %}"
    )
    build = builder(llama, template)
    assert build(prompt="hi", system_prompt="S").text == "[S\n\nhi]"
    assert build(messages=[user("hi"), {"role": "system", "content": "S"}]).text == "[hi][S]"


def test_a_refusal_that_no_repair_mends_is_the_templates_own(llama):
    template = "{% if 'x' in messages[-1].content %}{{ raise_exception('no x') }}{% endif %}."
    with pytest.raises(errors.ChatTemplateError, match="no x"):
        builder(llama, template)(prompt="x")


def test_a_final_message_is_continued_only_in_a_chat(llama):
    chat = [user("hi"), {"role": "assistant", "content": "Well, <|eot|> "}]
    prompt = builder(llama)(messages=chat, continue_final_message=True)
    assert prompt.text == "<s><|user|>hi<|eot|><|assistant|>Well, <|eot|> "
    assert prompt.ids.count(3) == 1
    with pytest.raises(errors.ChatTemplateError, match="continue_final_message has no effect"):
        builder(llama)(prompt="hi", prompt_template="{prompt}", continue_final_message=True)


def test_messages_need_a_chat_template(tokenizers):
    with pytest.raises(errors.ChatTemplateError, match="no chat template"):
        builder(tokenizers["sentencepiece"])(messages=[user("hi")])


@pytest.mark.parametrize("inputs", [{}, {"prompt": " \n"}, {"prompt_template": " {prompt}"}])
def test_a_blank_prompt_is_refused(llama, inputs):
    with pytest.raises(errors.PromptRequired, match="E1001"):
        builder(llama)(**inputs)


def test_a_long_prompt_is_refused_with_both_numbers(tokenizers):
    build = builder(tokenizers["byte-level"], max_tokens=15, template="{prompt}")
    assert len(build(prompt=" a" * 15).ids) == 15
    with pytest.raises(errors.PromptTooLong, match=r"E1002.* 20 tokens.* 15\."):
        build(prompt=" a" * 20)


def test_a_huge_prompt_is_refused_without_tokenising_it_all(tokenizers):
    with pytest.raises(errors.PromptTooLong, match=r"has over \d{4,5} tokens"):
        builder(tokenizers["byte-level"])(prompt="word " * 1_500_000)
