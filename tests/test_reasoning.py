"""Reasoning and streamed calls through the pipeline and each front end, on a scripted engine."""

import asyncio
import contextlib
import json

import pytest

from cog_llm import LLM, ReasoningEvent, TextEvent, errors

from .batch.support import Batch, write
from .server.test_openai_edges import HI, serve  # noqa: F401 - a fixture
from .support.cog_client import CogClient
from .support.families import TIDE
from .support.processes import Server
from .support.scripted_triton import CUT, INPUTS, ScriptedTriton, event, tokens
from .support.tiny_tokenizer import CHAT_TEMPLATE, EOS, write_model, write_tokenizer

REASONING = "<think>\nHm.\n\nSo.\n</think>\n\n"
NUMBER = {"type": "object", "properties": {"m": {"type": "integer"}}, "required": ["m"]}
LONG = json.dumps({"port": "Brest, " * 40})
MAY_THINK = CHAT_TEMPLATE + "{# </think> #}"
OPENS = CHAT_TEMPLATE + "<think>{{ '\\n' }}"


class Model:
    """Writes `free` while it has no grammar, or else `constrained`, and `after` once it is cut."""

    def __init__(self, triton, tokenizer):
        self.free = REASONING + "Four metres."
        self.constrained = '{"m": 4}'
        self.after = "Four."
        self._triton = triton
        self._tokenizer = tokenizer
        triton.script = self._reply

    def _reply(self, body):
        text = self.after if "</think>" in self._text(body) else self.free
        text = self.constrained if "guided_decoding_guide" in body else text
        ids = [*self._tokenizer.encode_further(text), EOS][: body["request_output_len"]]
        if body.get("return_log_probs"):
            return [event({"output_ids": i, "output_log_probs": -1.0}) for i in ids]
        return tokens(*ids)

    def _text(self, body):
        return self._tokenizer.backend.decode(body["input_ids"], skip_special_tokens=False)

    def legs(self):
        """What each request had after the prompt, and whether it had a grammar."""
        bodies = [body for body in self._triton.requests if "<|assistant|>" in self._text(body)]
        self._triton.requests.clear()
        return [
            (self._text(b).partition("<|assistant|>")[2], "guided_decoding_guide" in b)
            for b in bodies
        ]


@pytest.fixture
async def triton():
    inputs = [*INPUTS, "guided_decoding_guide", "guided_decoding_guide_type"]
    async with ScriptedTriton(inputs, {"guided_decoding_backend": "xgrammar"}) as server:
        yield server


@pytest.fixture
def model(triton, tokenizers):
    return Model(triton, tokenizers["byte-fallback"])


@pytest.fixture
def folder(tmp_path):
    return write_tokenizer(write_model(tmp_path / "thinker"), MAY_THINK)


@pytest.fixture
async def thinker(model, triton, folder):
    async with LLM(folder, engine_url=triton.url) as llm:
        yield llm


async def test_a_completion_has_the_one_text_and_its_parts(thinker):
    stream = thinker.stream("Hi", logprobs=0)
    events = [item async for item in stream.events()]
    reply = stream.result
    count = len(thinker.info.tokenizer.encode_further(REASONING))
    assert (reply.text, reply.reasoning) == (REASONING + "Four metres.", "Hm.\n\nSo.")
    assert (reply.answer, reply.reasoning_token_count) == ("Four metres.", count)
    for kind, text, tokens_of in (
        (ReasoningEvent, reply.reasoning, reply.logprobs[:count]),
        (TextEvent, reply.answer, reply.logprobs[count:]),
    ):
        assert "".join(e.text for e in events if isinstance(e, kind)) == text
        assert [t for e in events if isinstance(e, kind) for t in e.logprobs] == tokens_of
    assert "".join([text async for text in thinker.stream("Hi")]) == reply.text
    hidden = await thinker.generate("Hi", include_reasoning=False)
    assert (hidden.text, hidden.reasoning) == ("Four metres.", "")
    assert hidden.output_token_count == reply.output_token_count


async def test_reasoning_is_closed_at_its_budget_and_max_tokens_counts_both(thinker, model):
    model.free = "<think>" + "a" * 90
    reply = await thinker.generate("Hi", max_reasoning_tokens=20)
    reasoning = thinker.info.tokenizer.backend.decode(
        thinker.info.tokenizer.encode_further(model.free)[:20]
    )
    assert model.legs() == [("", False), (f"{reasoning}\n</think>\n\n", False)]
    assert (reply.text, reply.finish_reason) == (f"{reasoning}\n</think>\n\nFour.", "stop")
    for limit in (22, reply.output_token_count - 2):
        cut = await thinker.generate("Hi", max_reasoning_tokens=20, max_tokens=limit)
        assert (cut.output_token_count, cut.finish_reason) == (limit, "length")
        assert cut.text.count("</think>") == 1


async def test_a_budget_never_splits_a_character(thinker, model):
    model.free = "<think>" + "🦜" * 20
    for budget in range(10, 15):
        assert set((await thinker.generate("Hi", max_reasoning_tokens=budget)).reasoning) == {"🦜"}


async def test_none_stops_a_model_that_has_no_switch_from_thinking(thinker):
    assert (await thinker.generate("Hi", reasoning_effort="none")).text == "Four."


async def test_a_deployments_default_spares_raw_prompts(model, triton, folder):
    async with LLM(folder, engine_url=triton.url, defaults={"reasoning_effort": "none"}) as llm:
        assert (await llm.generate("Hi")).text == "Four."
        assert (await llm.generate("Hi", reasoning_effort="low")).reasoning
        assert (await llm.generate("Hi", prompt_template="{prompt}")).text == model.free


@pytest.mark.parametrize(
    ("free", "before"),
    [
        (REASONING + "Four metres.", REASONING),
        ("<think>\nHm.", "<think>\nHm.\n</think>\n\n"),  # it ends in mid-reasoning
        ("Four metres.", ""),
        ("\n<b>Four", ""),
    ],
)
async def test_the_grammar_comes_on_after_the_reasoning(thinker, model, free, before):
    model.free = free
    reply = await thinker.generate("Hi", json_schema=NUMBER, logprobs=0)
    assert model.legs() == [("", False), (before, True)]
    assert (reply.text, reply.answer) == (before + '{"m": 4}', '{"m": 4}')
    assert len(reply.logprobs) == reply.output_token_count


async def test_a_forced_call_follows_reasoning_that_the_prompt_opened(model, triton, tmp_path):
    folder = write_tokenizer(write_model(tmp_path / "opens"), OPENS)
    model.free = "Hm.\n</think>No call."
    model.constrained = '{"name": "tide", "arguments": {}}'
    async with LLM(folder, engine_url=triton.url) as llm:
        reply = await llm.generate("Hi", tools=TIDE, tool_choice="tide")
    assert [guided for _, guided in model.legs()] == [False, True]
    assert (reply.reasoning, reply.answer, reply.tool_calls[0].name) == ("Hm.", "", "tide")


async def test_an_answer_after_reasoning_is_still_validated_and_exact(thinker, model):
    model.constrained = " <think>"
    assert (await thinker.generate("Hi", choices=[" <think>"])).answer == " <think>"
    with pytest.raises(errors.SchemaViolated):
        await thinker.generate("Hi", json_schema=NUMBER)


async def test_a_model_that_never_thinks_gets_its_grammar_at_once(model, triton, tiny_model):
    async with LLM(tiny_model, engine_url=triton.url) as llm:
        await llm.generate("Hi", json_schema=NUMBER)
    assert model.legs() == [("", True)]


async def test_a_stream_that_breaks_in_reasoning_is_an_error_and_not_its_end(thinker, triton):
    triton.script = [*tokens(*thinker.info.tokenizer.encode_further("<think>Hm")), CUT]
    with pytest.raises(errors.EngineError):
        await thinker.generate("Hi", json_schema=NUMBER)


async def test_chat_completions_have_the_reasoning_apart_unless_it_is_inline(serve, model, folder):  # noqa: F811
    for form, content, reasoning in (
        ("separate", "Four metres.", "Hm.\n\nSo."),
        ("inline", model.free, ""),
    ):
        async with serve(model=folder, reasoning_format=form) as http:
            create = http.sdk.chat.completions.create
            whole = await create(**HI, logprobs=True)
            chunks = [c.choices[0] async for c in await create(**HI, stream=True, logprobs=True)]
        choice = whole.choices[0]
        deltas = [chunk.delta.model_dump() for chunk in chunks]
        for key, text in (
            ("content", content),
            ("reasoning", reasoning),
            ("reasoning_content", reasoning),
        ):
            assert choice.message.model_dump().get(key, "") == text
            assert "".join(delta.get(key) or "" for delta in deltas) == text
        assert "".join(token.token for token in choice.logprobs.content) == content
        assert [
            t for c in chunks if c.logprobs for t in c.logprobs.content
        ] == choice.logprobs.content
        assert (
            0
            < whole.usage.completion_tokens_details.reasoning_tokens
            < whole.usage.completion_tokens
        )


async def test_the_sdk_puts_streamed_arguments_together(serve, model, triton, tokenizers):  # noqa: F811
    call = f'<tool_call>{{"name": "tide", "arguments": {LONG}}}</tool_call>'
    ids = tokenizers["byte-fallback"].encode_further(call * 2)
    async with serve(stream_interval=0) as http:
        rest = asyncio.Event()
        triton.script = [*tokens(*ids[:150]), rest, *tokens(*ids[150:], EOS)]
        async with http.sdk.chat.completions.stream(**HI, tools=TIDE) as stream:
            async for item in stream:
                if item.type == "tool_calls.function.arguments.delta" and "Brest" in item.arguments:
                    rest.set()  # the call has not ended yet
            (choice,) = (await stream.get_final_completion()).choices
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls]
        assert (calls, choice.finish_reason) == ([("tide", LONG)] * 2, "tool_calls")
        assert len({c.id for c in choice.message.tool_calls}) == 2
        cut = await http.sdk.chat.completions.create(**HI, tools=TIDE, max_tokens=150, stream=True)
        choices = [chunk.choices[0] async for chunk in cut]
    assert choices[-1].finish_reason == "length"
    text = "".join(c.delta.content or "" for c in choices)
    assert call.startswith(text)
    assert "Brest" in text


@pytest.mark.slow
async def test_cog_gives_one_text_or_only_the_answer(model, triton, folder):
    server = Server("--api", "cog", "--model", folder, "--engine-url", triton.url)
    await asyncio.to_thread(server.__enter__)
    with contextlib.ExitStack() as stack:
        stack.push(server)
        cog = CogClient(server.url)
        prediction = await cog.predict(prompt="Hi", reasoning_effort="")
        assert await cog.text(prompt="Hi", include_reasoning=False) == "Four metres."
        assert await cog.text(prompt="Hi", reasoning_effort="none") == "Four."
    assert "".join(prediction["output"]) == model.free
    assert prediction["metrics"]["reasoning_token_count"] > 0


async def test_a_batch_row_has_both_parts_and_keeps_its_own_answer(thinker, triton, model):
    rows = [{"prompt": "Hi"}, {"prompt": "Hi", "answer": "gold"}]
    script = triton.script
    batch = Batch(triton, thinker)
    triton.script = script
    plain, graded = await batch(write("rows.jsonl", rows))
    assert (plain["output"], plain["reasoning"]) == ([model.free], ["Hm.\n\nSo."])
    assert (plain["answer"], graded["answer"]) == (["Four metres."], "gold")
    assert graded["output_answer"] == ["Four metres."]
