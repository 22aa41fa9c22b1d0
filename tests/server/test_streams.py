"""What a client sees of its connection: comments, whole replies, and that leaving is noticed."""

import asyncio
import contextlib
import gc
import itertools
import json
import random

import pytest

from cog_llm import LLM
from cog_llm.generation.generation import Generation
from cog_llm.request.events import EndEvent, StartEvent
from cog_llm.server import streaming
from cog_llm.server.openai.bodies import CompletionBody
from tests.support.processes import eventually
from tests.support.scripted_triton import HANG, tokens
from tests.support.tiny_tokenizer import EOS

from .support import CHAT, HI, TEXT, raw_request, samples

COUNTED = "cog_llm_http_requests_total"
COMMENT, END = b": keep-alive\n\n", b"\r\n0\r\n\r\n"


def alive(kind):
    """With those that only a collection would free."""
    return sum(type(each) is kind for each in gc.get_objects())


@pytest.fixture
async def connection(http):
    reader, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
    with contextlib.closing(writer):
        yield reader, writer


@pytest.fixture
def no_collector():
    """So that whatever is in a cycle stays."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def chatty(monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.02)


async def test_a_silent_stream_gets_comments_also_while_the_server_drains(chatty, serve, triton):
    received = b""
    async with serve() as http:
        triton.script = [*tokens(300), go := asyncio.Event(), *tokens(300, EOS)]
        async with http.stream("POST", CHAT, json=HI | {"stream": True}) as response:
            async for data in response.aiter_bytes():
                if COMMENT in data and COMMENT not in received:
                    http.server.cancel()
                received += data
                if received.count(COMMENT) > 10:
                    go.set()
    *events, last = received.replace(COMMENT, b"").split(b"\n\n")[:-1]
    assert json.loads(events[-1].removeprefix(b"data: "))["choices"][0]["finish_reason"] == "stop"
    assert last == b"data: [DONE]"


async def test_no_comment_follows_a_stream_or_falls_into_plain_json(chatty, connection, triton):
    reader, writer = connection
    triton.script = tokens(300, EOS)
    writer.write(raw_request(stream=True))
    await reader.readuntil(END)
    triton.script = [go := asyncio.Event(), *tokens(300, EOS)]
    writer.write(raw_request("connection: close"))
    await asyncio.sleep(0.2)
    go.set()
    head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200")
    assert json.loads(body)["usage"]["completion_tokens"] == 2


async def test_requests_sent_together_get_whole_replies_before_the_connection_closes(
    connection, triton
):
    reader, writer = connection
    triton.script = tokens(300, 300, 300, EOS)
    writer.write(
        raw_request(stream=True, max_tokens=1) + raw_request("connection: close", stream=True)
    )
    first, second, rest = (await reader.read()).split(END)
    assert (b'"length"' in first, b'"stop"' in second, rest) == (True, True, b"")
    assert all(reply.endswith(b"data: [DONE]\n\n") for reply in (first, second))


@pytest.mark.parametrize("padding", [0, 3_000_000])
@pytest.mark.parametrize("stream", [False, True])
async def test_leaving_frees_the_engine_whatever_the_size_of_the_body(
    connection, triton, stream, padding
):
    triton.script = [HANG]
    connection[1].write(raw_request(stream=stream, padding=padding))
    await eventually(lambda: triton.open_streams == 1)
    connection[1].close()
    await eventually(lambda: triton.open_streams == 0, 10)


async def test_clients_that_leave_as_they_ask_hold_nothing(serve, triton):
    async with serve() as http:
        triton.script = [HANG]
        address = http.base_url.host, http.base_url.port
        writers = [(await asyncio.open_connection(*address))[1] for _ in range(40)]
        for writer in writers:
            writer.write(raw_request(stream=True))
            writer.close()
        async with asyncio.timeout(10):
            while True:
                seen = await samples(http)
                if sum(n for key, n in seen.items() if key[:2] == (COUNTED, CHAT)) == 40:
                    break
        assert seen["cog_llm_running",] == seen["cog_llm_queued",] == 0
        await eventually(lambda: triton.open_streams == 0, 10)


async def test_an_offer_to_upgrade_to_http_2_is_passed_over(connection, triton):
    reader, writer = connection
    offer = ("connection: Upgrade, HTTP2-Settings", "upgrade: h2c", "http2-settings: AAMAAABk")
    for _ in range(2):
        writer.write(raw_request(*offer, max_tokens=2, stream=True))
        reply = await reader.readuntil(END)
        assert reply.startswith(b"HTTP/1.1 200")
        assert reply.endswith(b"data: [DONE]\n\n" + END)
    triton.script = [HANG]
    writer.write(raw_request(*offer))
    await eventually(lambda: triton.open_streams == 1)
    writer.close()
    await eventually(lambda: triton.open_streams == 0, 10)


async def test_a_client_of_http_1_0_gets_a_stream_without_chunks(connection):
    reader, writer = connection
    writer.write(raw_request(version="1.0", max_tokens=2, stream=True))
    head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200")
    assert b"chunked" not in head
    *events, last = body.removesuffix(b"\n\n").split(b"\n\n")
    chunks = [json.loads(event.removeprefix(b"data: ")) for event in events]
    assert (chunks[-1]["choices"][0]["finish_reason"], last) == ("length", b"data: [DONE]")


@pytest.fixture
def slow_thinker(triton, tokenizers):
    """The engine sends each token by itself."""
    text = '<think>the 🦜 river</think>the fox and 鬱,\n then %s \\ "the" fox'
    ids = tokenizers["byte-fallback"].encode(text)
    triton.script = [step for sent in tokens(*ids, EOS) for step in (sent, 0.002)]


async def test_text_keeps_its_order_for_a_reader_that_falls_behind(
    slow_thinker, triton, tiny_model
):
    rng = random.Random(0)
    events = []
    async with LLM(tiny_model, engine_url=triton.url, stream_interval=0) as llm:
        replies = await llm.prepare([{"messages": HI["messages"]}], 3)
        async for event in replies.events():
            await asyncio.sleep(rng.choice([0, 0, 0.005]))
            events.append(event)
    for index in range(3):
        start, *texts, end = [event for event in events if event.index == index]
        assert (type(start), type(end)) == (StartEvent, EndEvent)
        assert "".join(event.inline for event in texts) == end.result.text
        assert end.result.reasoning == "the 🦜 river"


@pytest.mark.parametrize(("path", "form"), [(CHAT, "separate"), (CHAT, "inline"), (TEXT, "inline")])
async def test_a_stream_says_what_the_whole_reply_does_and_leaves_no_garbage(
    no_collector,
    slow_thinker,
    serve,
    path,
    form,
):
    def said(choices, index, field):
        parts = [c.get("delta") or c.get("message") or c for c in choices if c["index"] == index]
        return "".join(part.get(field, "") for part in parts)

    body = (HI if path == CHAT else {"prompt": "hi"}) | {"n": 2, "max_tokens": 99}
    async with serve(stream_interval=0, reasoning_format=form) as client:
        whole = (await client.post(path, json=body)).json()["choices"]
        before = alive(Generation)
        events = (await client.post(path, json=body | {"stream": True})).text.split("data: ")
        assert alive(Generation) <= before
    streamed = [choice for data in events[1:-1] for choice in json.loads(data)["choices"]]
    assert len(streamed) > 8
    assert all(data.isascii() for data in events)
    for index, field in itertools.product(range(2), ["text", "content", "reasoning_content"]):
        assert said(streamed, index, field) == said(whole, index, field)


@pytest.mark.parametrize("more", [{"max_tokens": 1}, {"temperature": 9}, {"prompt": "🦜" * 2000}])
async def test_a_body_is_freed_at_once_whether_it_is_answered_or_refused(
    no_collector,
    http,
    more,
):
    before = alive(CompletionBody)
    await http.post(TEXT, json={"prompt": "hi"} | more)
    # The thread that refused a long prompt holds its error until that thread next runs.
    await eventually(lambda: alive(CompletionBody) <= before, 10)
