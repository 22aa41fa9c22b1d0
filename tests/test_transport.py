"""The HTTP client for streams, and the shortcuts on a token's way."""

import asyncio
import contextlib
import json
import random
import time

import httpx
import pytest

from cog_llm.system import fast_json, keep_alive
from cog_llm.system.sse import EventDecoder
from cog_llm.system.transport import StreamingClient, read_start

from .support.processes import eventually
from .support.scripted_triton import event

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"transfer-encoding: chunked\r\n\r\n1\r\na\r\n"


@contextlib.asynccontextmanager
async def client_of(*script, userinfo=""):
    """A server that sends these bytes, waits for these events, and then hangs up."""

    async def serve(reader, writer):
        with contextlib.closing(writer):
            heads.append(await reader.readuntil(b"{}"))
            for step in script:
                writer.write(step) if isinstance(step, bytes) else await step.wait()

    heads, server = [], await asyncio.start_server(serve, "127.0.0.1", 0)
    url = f"http://{userinfo}127.0.0.1:{server.sockets[0].getsockname()[1]}/v1?a=1"
    with contextlib.closing(server):
        async with StreamingClient(httpx.URL(url)) as client:
            client.heads = heads
            yield client


@pytest.mark.parametrize(
    "reply",
    [
        CHUNKED + b"0\r\n\r\n",
        OK + b"\r\na",
        b"HTTP/1.1 100 Go\r\n\r\n" + OK + b"content-length: 1\r\n\r\na",
    ],
)
async def test_a_body_is_whole_however_it_is_framed(reply):
    async with client_of(reply, userinfo="u:p@") as client:
        assert await read_start(await client.post_stream("/go", {})) == b"a"
        assert client.heads[0].startswith(b"POST /v1/go?a=1 HTTP/1.1\r\n")
        assert b"authorization: Basic dTpw\r\n" in client.heads[0]


@pytest.mark.parametrize(
    "reply", [CHUNKED, OK + b"content-length: 2\r\n\r\na", b"", b"SSH-2.0\r\n"]
)
async def test_a_reply_that_is_cut_or_is_not_http_is_an_error(reply):
    async with client_of(reply) as client:
        with pytest.raises(httpx.ReadError):
            await read_start(await client.post_stream("/go", {}))


async def test_a_reader_that_lingers_is_woken_by_the_end():
    go = asyncio.Event()
    async with client_of(CHUNKED, go, b"1\r\nb\r\n0\r\n\r\n") as client:
        reply = await client.post_stream("/go", {})
        assert await reply.read() == b"a"
        go.set()
        assert await reply.read(not_before=time.monotonic() + 10**6) == b"b"


def test_events_are_the_same_whole_and_byte_by_byte():
    rng = random.Random(0)
    pieces = [
        b"data: ",
        b"data: x\n\n",
        b"\n",
        b"\n\n",
        b"\r\n",
        b"event: e\n",
        b"id: 1\n",
        b": c",
        b"y",
    ]
    for _ in range(3000):
        reads = [b"".join(rng.choices(pieces, k=rng.randint(1, 4))) for _ in range(3)]
        whole, quick, slow = EventDecoder(), EventDecoder(), EventDecoder()
        expected = [e for byte in b"".join(reads) for e in slow.feed(bytes([byte]))]
        assert [e for read in reads for e in whole.feed(read)] == expected
        assert [text for read in reads for text in quick.feed_data(read)] == [
            e.data for e in expected
        ]


@pytest.mark.parametrize(
    "content", [{"é": '\\é\u2028 "🦜鬱\x85'}, {"a": "é " * 999}, {"a": "\ud800"}, {"a": 2**70}]
)
def test_what_orjson_lacks_still_arrives_as_ascii(content):
    assert json.loads(fast_json.ascii_dumps(content).decode("ascii")) == content


async def test_a_reply_is_the_same_whatever_the_size_of_the_engines_chunks(scripted, triton):
    rng, tokenizer = random.Random(0), scripted.info.tokenizer
    words = ["the fox", " 🦜", " and", "鬱", ", then", "<think>", "</think>", " river"]
    for _ in range(60):
        ids = tokenizer.encode("".join(rng.choices(words, k=8))) + [2] * rng.randint(0, 1)
        asked = {"max_tokens": rng.randint(1, len(ids)), "stop": rng.choice([[], ["n r"], ["🦜"]])}
        replies = []
        for size in (1, rng.randint(2, 9)):
            triton.script = [
                event({"output_ids": ids[n : n + size]}) for n in range(0, len(ids), size)
            ]
            reply = await scripted.generate("Hi", **asked)
            replies.append(
                (reply.text, reply.answer, reply.output_token_count, reply.finish_reason)
            )
        assert replies[0] == replies[1]


WHOLE = CHUNKED + b"0\r\n\r\n"


@contextlib.asynccontextmanager
async def kept_client(*replies):
    """Each request gets the next reply's steps, of which None hangs up. Yields who was asked."""

    async def serve(reader, writer):
        writers.append(writer)
        with contextlib.closing(writer), contextlib.suppress(EOFError, OSError):
            while await reader.readuntil(b"{}"):
                asked.append(writers.index(writer))
                for step in next(scripts):
                    if step is None:
                        return
                    writer.write(step) if isinstance(step, bytes) else await step.wait()

    writers, asked, scripts = [], [], iter(replies)
    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    url = httpx.URL(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
    with contextlib.closing(server):
        async with StreamingClient(url, keeps_alive=True) as client:
            yield client, asked, writers
        await eventually(lambda: all(writer.is_closing() for writer in writers))


async def body_of(client):
    async with contextlib.aclosing(await client.post_stream("/go", {})) as reply:
        return await read_start(reply)


@pytest.mark.parametrize(
    ("first", "connections"),
    [
        (WHOLE, [0, 0]),
        (WHOLE.replace(OK, OK + b"connection: close\r\n"), [0, 1]),
        (WHOLE.replace(b"200 OK", b"500 No"), [0, 1]),
        (WHOLE + OK, [0, 1]),
    ],
)
async def test_a_connection_is_used_again_only_after_a_clean_reply(first, connections):
    async with kept_client([first], [WHOLE]) as (client, asked, _):
        assert [await body_of(client) for _ in range(2)] == [b"a", b"a"]
        assert asked == connections


async def test_an_old_connection_that_drops_a_request_unanswered_costs_nothing():
    async with kept_client([WHOLE], [None], [WHOLE]) as (client, asked, _):
        assert [await body_of(client) for _ in range(2)] == [b"a", b"a"]
        assert asked == [0, 0, 1]


@pytest.mark.parametrize(
    ("replies", "connections"),
    [([[None], [None]], [0, 0, 1]), ([[b"HTTP/1.1 2", None]], [0, 0]), ([[CHUNKED, None]], [0, 0])],
)
async def test_a_request_is_sent_again_once_and_never_after_a_part_of_its_reply(
    replies, connections
):
    async with kept_client([WHOLE], *replies) as (client, asked, _):
        await body_of(client)
        with pytest.raises(httpx.ReadError):
            await body_of(client)
        assert asked == connections


async def test_what_a_server_says_to_an_idle_connection_is_nobodys_reply():
    async with kept_client([WHOLE], [WHOLE]) as (client, asked, writers):
        await body_of(client)
        writers[0].write(OK + b"content-length: 1\r\n\r\nb")
        await eventually(writers[0].is_closing)
        assert (await body_of(client), asked) == (b"a", [0, 1])


async def test_a_connection_that_was_idle_for_long_is_not_trusted(monkeypatch):
    monkeypatch.setattr(keep_alive, "_MAX_IDLE_SECONDS", 0)
    async with kept_client([WHOLE], [WHOLE]) as (client, asked, _):
        assert [await body_of(client) for _ in range(2)] == [b"a", b"a"]
        assert asked == [0, 1]


async def test_a_reply_that_is_dropped_ends_its_connection_unless_it_said_that_it_was_over():
    async with kept_client([CHUNKED], [CHUNKED], [WHOLE]) as (client, asked, writers):
        await (await client.post_stream("/go", {})).aclose()
        await eventually(writers[0].is_closing)
        reply = await client.post_stream("/go", {})
        assert await reply.read() == b"a"
        reply.expect_end()
        await reply.aclose()
        writers[1].write(b"0\r\n\r\n")
        assert await reply.read() == b""
        assert (await body_of(client), asked) == (b"a", [0, 1, 1])
