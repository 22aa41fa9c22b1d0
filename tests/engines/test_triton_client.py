"""Whatever Triton sends, the caller gets the right text or a coded error."""

import asyncio
import gc
import random
import threading

import httpx
import pytest

from cog_llm import LLM, errors
from cog_llm.system.net import free_port
from cog_llm.text.tokenizer import Tokenizer
from tests.support.file_server import FileServer
from tests.support.processes import eventually
from tests.support.scripted_triton import CUT, HANG, INPUTS, ScriptedTriton, event, tokens
from tests.support.tiny_tokenizer import EOS, EOT

TOO_LONG = "Prompt length (9) exceeds maximum input length (8). Set log level to info"


@pytest.fixture
def ids(tokenizers):
    return tokenizers["byte-fallback"].encode


@pytest.mark.parametrize(
    ("status", "script", "code"),
    [
        (400, [b'{"error": "unknown model"}'], "E2100"),
        (400, [b'{"error": "%s"}' % TOO_LONG.encode()], "E1002"),
        (500, [event({"error": TOO_LONG})], "E1002"),
        (500, [event({"error": "EndId (9) is not within acceptable range [-1, 8)."})], "E2102"),
        (502, [b"<html>Bad gateway</html>"], "E2100"),
        (503, [], "E2100"),
        (200, [*tokens(300), event({"error": "Executor failed"})], "E2100"),
        (200, [event({"error": "", "output_ids": 300})], "E2100"),
        (200, [*tokens(300), b"data: {oops\n\n"], "E2103"),
        (200, [event({"text_output": "hi"})], "E2104"),
        (200, [event({"output_ids": "hi"})], "E2104"),
        (200, [event({"output_ids": 2**40})], "E2104"),
        (200, [event([1])], "E2104"),
        (200, [*tokens(300), CUT], "E2105"),
        (200, [*tokens(300), b'data: {"output_ids": 3'], "E2105"),
        (200, [b"<html>Sign in to this network</html>"], "E2105"),
        (200, [], "E2105"),
    ],
)
async def test_a_failure_is_never_a_success(scripted, triton, status, script, code):
    triton.status = status
    triton.script = script
    with pytest.raises(errors.CogLLMError) as caught:
        await scripted.generate("hi")
    assert caught.value.code == code


async def test_text_before_a_failure_is_delivered(scripted, triton, ids):
    triton.script = [*tokens(*ids("red")), CUT]
    stream = scripted.stream("hi")
    assert await anext(stream) == " red"
    with pytest.raises(errors.TritonStreamBroken):
        await anext(stream)


async def test_our_own_model_must_end_with_its_end_token(tiny_model):
    async with (
        ScriptedTriton(parameters={"cog_llm_engine": "openvino"}) as triton,
        LLM(tiny_model, engine_url=triton.url) as llm,
    ):
        triton.script = tokens(300)
        with pytest.raises(errors.TritonStreamBroken):
            await llm.generate("hi")


@pytest.mark.parametrize("ending", [[EOS], [EOT], []])
async def test_every_end_token_ends_the_reply_whether_it_is_sent_or_not(
    scripted, triton, ids, ending
):
    triton.script = tokens(*ids("red"), *ending, *ids("more" if ending else ""))
    reply = await scripted.generate("hi")
    assert (reply.text, reply.finish_reason) == (" red", "stop")
    assert reply.output_token_count == len(ids("red")) + 1


async def test_events_may_be_split_anywhere_and_hold_any_number_of_ids(scripted, triton, ids):
    reply = ids("ok 🦜 then STOP and more")
    pieces = [reply[:3], [], reply[3], [*reply[4:], -1]]
    data = b": hello\r\n\r\n" + b"".join(event({"output_ids": p, "id": "\u2028"}) for p in pieces)
    rng = random.Random(6)
    for _ in range(20):
        cuts = sorted({0, len(data), *rng.sample(range(len(data)), 15)})
        triton.script = [data[start:end] for start, end in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
        assert (await scripted.generate("hi", stop=["STOP"])).text == " ok 🦜 then "


async def test_max_tokens_is_cut_to_the_room_left(triton, tiny_model):
    async with LLM(tiny_model, engine_url=triton.url, context_length=16) as llm:
        reply = await llm.generate("red", min_tokens=100)
    assert reply.input_token_count + reply.output_token_count == 16
    assert triton.requests[-1]["min_tokens"] == reply.output_token_count


async def test_the_deployments_defaults_apply(triton, tiny_model, ids):
    defaults = {"max_tokens": 9, "temperature": 1.5}
    async with LLM(tiny_model, engine_url=triton.url, defaults=defaults, stop_sequences="g") as llm:
        triton.script = tokens(*ids("red green"))
        assert (await llm.generate("hi")).text == " red "
    assert triton.requests[-1].items() >= {"request_output_len": 9, "temperature": 1.5}.items()


async def test_names_are_learnt_from_the_models_metadata(tiny_model):
    older = {"seed": "random_seed", "min_tokens": "min_length", "frequency_penalty": "other"}
    async with (
        ScriptedTriton([older.get(name, name) for name in INPUTS]) as triton,
        LLM(tiny_model, engine_url=triton.url) as llm,
    ):
        await llm.generate("hi", seed=0, min_tokens=3, max_tokens=3)
        assert triton.requests[-1].items() >= {"random_seed": 0, "min_length": 3}.items()
        with pytest.raises(errors.UnsupportedOption, match="frequency_penalty"):
            await llm.generate("hi", frequency_penalty=1)


@pytest.mark.parametrize("leave", ["close", "drop", "cancel", "stop"])
async def test_leaving_closes_the_engines_stream(scripted, triton, ids, leave):
    triton.script = [*tokens(*ids("red green")), HANG]
    stream = scripted.stream("hi", stop=["green"] if leave == "stop" else None)
    await anext(stream)
    if leave == "close":
        await stream.aclose()
    elif leave == "drop":
        del stream
        gc.collect()
    elif leave == "cancel":
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(_read_all(stream), 0.1)
    await eventually(lambda: triton.open_streams == 0 == scripted._pipeline.limiter.admitted, 10)


async def _read_all(stream):
    return [chunk async for chunk in stream]


async def test_a_reader_that_stops_reading_holds_up_nobody(triton, tiny_model):
    async with LLM(tiny_model, engine_url=triton.url, max_concurrency=1) as llm:
        slow = llm.stream("hi", max_tokens=300)
        first = await anext(slow)
        other = await llm.generate("hi", max_tokens=300)
        rest = await _read_all(slow)
    assert len(rest) == 1
    assert first + rest[0] == other.text


async def test_a_full_queue_refuses_at_once_and_a_cancelled_wait_frees_its_place(
    triton, tiny_model
):
    async with LLM(tiny_model, engine_url=triton.url, max_concurrency=1, max_queue=1) as llm:
        triton.script = [go := asyncio.Event(), *tokens(EOS)]
        running, waiting = (asyncio.create_task(llm.generate("hi")) for _ in range(2))
        await eventually(lambda: triton.open_streams == 1)
        with pytest.raises(errors.QueueFull):
            await llm.generate("hi")
        waiting.cancel()
        await asyncio.wait([waiting])
        triton.requests.clear()
        later = asyncio.create_task(llm.generate("hi"))
        go.set()
        await asyncio.gather(running, later)
    assert len(triton.requests) == 1


async def test_closing_the_model_ends_its_streams_with_a_code(scripted, triton):
    triton.script = [HANG]
    request = asyncio.create_task(scripted.generate("hi"))
    await eventually(lambda: triton.open_streams == 1)
    await scripted.close()
    with pytest.raises(errors.EngineStopped):
        await request


@pytest.mark.slow
async def test_a_wrong_engine_url_is_named(tiny_model):
    with pytest.raises(errors.EngineStartFailed, match="Nothing answers"):
        await LLM(tiny_model, engine_url=f"127.0.0.1:{free_port()}").start()
    with FileServer() as other, pytest.raises(errors.EngineStartFailed, match="not Triton"):
        await LLM(tiny_model, engine_url=other.url).start()
    async with ScriptedTriton(["text_input"]) as triton:
        with pytest.raises(errors.EngineStartFailed, match="input_ids"):
            await LLM(tiny_model, engine_url=triton.url).start()


@pytest.mark.parametrize(
    ("text", "schema", "problem"),
    [
        ("2x5", {"type": "number"}, "not JSON"),
        ('"a\tb"', {"type": "string", "maxLength": 9}, "not JSON"),
        ('"abc"', {"type": "string", "pattern": "^[a-c]+$", "maxLength": 2}, "too long"),
        ('"xyz"', {"type": "string", "pattern": "^[a-c]+$"}, "pattern"),
        ("1", {"$ref": "#"}, "cannot be applied"),
        ("[1, 1]", {"uniqueItems": True}, "non-unique"),
        (f'"{"a" * 40}"', {"pattern": "^(a|a)+$(?<!a)|^a"}, "could not be checked"),
    ],
)
async def test_a_reply_that_slips_past_the_grammar_is_an_error(
    tiny_model, ids, text, schema, problem
):
    inputs = [*INPUTS, "guided_decoding_guide", "guided_decoding_guide_type"]
    async with (
        ScriptedTriton(inputs, {"guided_decoding_backend": "xgrammar"}) as triton,
        LLM(tiny_model, engine_url=triton.url) as llm,
    ):
        triton.script = tokens(*ids(text), EOS)
        with pytest.raises(errors.SchemaViolated, match=problem):
            await llm.generate("hi", json_schema=schema)
        cut = await llm.generate("hi", json_schema=schema, max_tokens=1)
    assert cut.finish_reason == "length"


@pytest.mark.parametrize("inputs", [{"regex": "[0-9]+"}, {"choices": ["red", "blue"]}])
async def test_a_reply_that_slips_past_a_regex_is_an_error(tiny_model, ids, inputs):
    names = [*INPUTS, "guided_decoding_guide", "guided_decoding_guide_type"]
    async with (
        ScriptedTriton(names, {"guided_decoding_backend": "xgrammar"}) as triton,
        LLM(tiny_model, engine_url=triton.url) as llm,
    ):
        triton.script = tokens(*ids("red"), EOS)
        with pytest.raises(errors.SchemaViolated, match="does not match"):
            await llm.generate("hi", **inputs)
    assert triton.requests[-1]["guided_decoding_guide_type"] == "regex"


async def test_tokenising_a_long_prompt_holds_up_no_other_request(scripted, monkeypatch):
    encode = Tokenizer.encode
    other_is_done = threading.Event()

    def slow(self, text, **options):
        assert len(text) < 1000 or other_is_done.wait(20)
        return encode(self, text, **options)

    monkeypatch.setattr(Tokenizer, "encode", slow)
    long = asyncio.create_task(scripted.generate("red " * 1000, max_tokens=1))
    await scripted.generate("hi", max_tokens=5)
    other_is_done.set()
    assert (await long).output_token_count == 1


async def test_the_scripted_triton_fails_a_test_that_sends_it_an_unknown_tensor():
    async def send():
        async with ScriptedTriton() as triton, httpx.AsyncClient(trust_env=False) as http:
            with pytest.raises(httpx.RemoteProtocolError):
                await http.post(triton.url, json={"colour": 1})

    with pytest.raises(AssertionError, match="would ignore"):
        await send()
