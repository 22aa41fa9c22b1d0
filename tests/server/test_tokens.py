"""The tokenizer's routes."""

import pytest

from tests.support.tiny_tokenizer import CHAT_TEMPLATE
from tests.text.test_tool_calls import TOOLS

from .support import CHAT, HI, error_of


@pytest.mark.slow
async def test_text_becomes_the_ids_of_transformers_and_comes_back(http, tokenizers):
    pretrained = tokenizers["byte-fallback"].pretrained
    for text in ("", "Hello  there 🦜</s>", "the dog " * 20_000):
        for special in (None, True, False):
            body = {"prompt": text, "add_special_tokens": special, "return_token_strs": special}
            ids = pretrained.encode(text, add_special_tokens=special is not False)
            assert (await http.post("/tokenize", json=body)).json() == {
                "count": len(ids),
                "max_model_len": (await http.sdk.models.list()).data[0].max_model_len,
                "tokens": ids,
                "token_strs": pretrained.convert_ids_to_tokens(ids) if special else None,
            }
        assert (await http.post("/detokenize", json={"tokens": ids})).json() == {"prompt": text}


async def test_a_chat_has_the_ids_that_the_engine_would_get(http, triton):
    begun = [*HI["messages"], {"role": "assistant", "content": "So<|eot|>"}]
    for more in (
        {},
        {"tools": TOOLS},
        {"add_generation_prompt": False},
        {"chat_template_kwargs": {"mood": "glad"}},
        {"messages": begun, "continue_final_message": True},
    ):
        assert (await http.post(CHAT, json=HI | more | {"max_tokens": 1})).is_success
        found = (await http.post("/tokenize", json=HI | more)).json()
        assert found["tokens"] == triton.requests[-1]["input_ids"]


async def test_the_info_has_what_lm_evaluation_harness_reads(serve, tmp_path):
    (path := tmp_path / "chat.jinja").write_text(other := CHAT_TEMPLATE + "!")
    for settings, template in (({}, CHAT_TEMPLATE), ({"chat_template": path}, other)):
        async with serve(**settings) as client:
            info = (await client.get("/lm-eval/tokenizer_info")).json()
        assert [info[f"{name}_token"] for name in ("bos", "eos", "pad")] == ["<s>", "</s>", None]
        assert info["chat_template"] == template


async def test_the_harness_finds_our_tokenizer_only_under_its_own_base_url(http, triton):
    assert error_of(await http.get("/tokenizer_info")) == (404, "E1011", None)
    body = {"prompt": "the dog", "add_special_tokens": False}
    ids = (await http.post("/lm-eval/tokenize", json=body)).json()["tokens"]
    back = await http.post("/lm-eval/detokenize", json={"tokens": ids})
    assert back.json() == {"prompt": "the dog"}
    reply = await http.post("/lm-eval/v1/completions", json={"prompt": [ids]})
    assert (reply.json()["object"], triton.requests[-1]["input_ids"]) == ("text_completion", ids)


async def test_bad_input_is_refused(http):
    for path, body, code, param in [
        ("/tokenize", {}, "E1100", "prompt"),
        ("/tokenize", HI | {"prompt": "a"}, "E1100", "prompt"),
        ("/tokenize", {"prompt": "a" * (9 << 20)}, "E1009", "prompt"),
        ("/tokenize", {"prompt": "a", "tools": TOOLS}, "E1005", "tools"),
        ("/tokenize", HI | {"add_special_tokens": True}, "E1103", "add_special_tokens"),
        ("/tokenize", HI | {"chat_template": "a"}, "E1103", "chat_template"),
        *(("/detokenize", {"tokens": [5, i]}, "E1100", "tokens") for i in (-1, 9999, 2**70, "a")),
    ]:
        assert error_of(await http.post(path, json=body)) == (400, code, param), path
