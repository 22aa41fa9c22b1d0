"""The HTTP client for streams of tokens."""

import asyncio
import contextlib
import errno
import gzip
import json
import random
import socket
import ssl
import subprocess

import httpx
import pytest

from cog_llm import errors
from cog_llm.system import aiohttp_transport, fast_json
from cog_llm.system.transport import StreamingClient

from .support.processes import eventually
from .support.scripted_triton import event

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"transfer-encoding: chunked\r\n\r\n1\r\na\r\n"


@contextlib.asynccontextmanager
async def client_of(*script, userinfo="", tls=None, **options):
    """A server that sends these bytes, waits for these events, and then hangs up."""

    async def serve(reader, writer):
        with contextlib.closing(writer):
            heads.append(await reader.readuntil(b"{}"))
            for step in script:
                writer.write(step) if isinstance(step, bytes) else await step.wait()

    heads = []
    server = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls)
    scheme = "https" if tls else "http"
    url = f"{scheme}://{userinfo}127.0.0.1:{server.sockets[0].getsockname()[1]}/v1?a=1"
    with contextlib.closing(server):
        async with StreamingClient(httpx.URL(url), **options) as client:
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
        assert await body_of(client) == b"a"
        assert client.heads[0].startswith(b"POST /v1/go?a=1 HTTP/1.1\r\n")
        assert b"authorization: Basic dTpw\r\n" in client.heads[0]


@pytest.mark.parametrize(
    "reply", [CHUNKED, OK + b"content-length: 2\r\n\r\na", b"", b"SSH-2.0\r\n"]
)
async def test_a_reply_that_is_cut_or_is_not_http_is_an_error(reply):
    async with client_of(reply) as client:
        with pytest.raises(httpx.ReadError):
            await body_of(client)


@pytest.mark.parametrize(
    "content", [{"é": '\\é\u2028 "🦜鬱\x85'}, {"a": "é " * 999}, {"a": "\ud800"}, {"a": 2**70}]
)
def test_what_orjson_lacks_still_arrives_as_ascii(content):
    assert json.loads(fast_json.ascii_dumps(content).decode("ascii")) == content


async def test_a_reply_is_the_same_whatever_the_size_of_the_engines_chunks(scripted, triton):
    rng = random.Random(0)
    tokenizer = scripted.info.tokenizer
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

    writers = []
    asked = []
    scripts = iter(replies)
    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    url = httpx.URL(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
    with contextlib.closing(server):
        async with StreamingClient(url, keeps_alive=True) as client:
            yield client, asked, writers
        await eventually(lambda: all(writer.is_closing() for writer in writers))


async def body_of(client):
    async with contextlib.aclosing(await client.post_stream("/go", {})) as reply:
        return await reply.read_all()


@pytest.mark.parametrize(
    ("first", "connections"),
    [
        (WHOLE, [0, 0]),
        (WHOLE.replace(OK, OK + b"connection: close\r\n"), [0, 1]),
        (WHOLE + OK + b"content-length: 1\r\n\r\nb", [0, 1]),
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
    [([[None], [None]], [0, 0, 1]), ([[CHUNKED, None]], [0, 0])],
)
async def test_a_request_is_sent_again_once_and_never_after_its_reply_has_begun(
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
        await writers[0].drain()
        await asyncio.sleep(0.05)  # for it to arrive while the connection is idle
        assert (await body_of(client), asked) == (b"a", [0, 1])


async def test_a_connection_that_was_idle_for_long_is_not_trusted(monkeypatch):
    monkeypatch.setattr(aiohttp_transport, "_MAX_IDLE_SECONDS", 0)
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


async def test_what_came_before_a_cut_is_read_before_the_error():
    async with client_of(CHUNKED) as client:
        reply = await client.post_stream("/go", {})
        assert await reply.read() == b"a"
        with pytest.raises(httpx.ReadError):
            await reply.read()


async def test_a_body_that_stops_being_http_is_an_error(monkeypatch):
    monkeypatch.setattr(aiohttp_transport, "_WATCH_SECONDS", 0.01)
    go = asyncio.Event()
    async with client_of(CHUNKED, go, b"oops\r\n") as client:
        reply = await client.post_stream("/go", {})
        assert await reply.read() == b"a"
        go.set()
        with pytest.raises(httpx.ReadError):
            await reply.read()


@pytest.mark.parametrize("sent", [b"", CHUNKED])
async def test_silence_is_a_timeout_before_and_after_the_head(sent):
    end = asyncio.Event()
    async with client_of(sent, end) as client:
        with pytest.raises(httpx.ReadTimeout):
            await (await client.post_stream("/go", {}, 0.1)).read_all()
    end.set()


@pytest.mark.parametrize("keeps_alive", [False, True])
@pytest.mark.parametrize("sent", [b"", CHUNKED])
async def test_closing_the_client_fails_its_readers(sent, keeps_alive):
    end = asyncio.Event()
    async with client_of(sent, end, keeps_alive=keeps_alive) as client:
        reading = asyncio.create_task(body_of(client))
        await eventually(lambda: client.heads)
        await client.aclose()
        with pytest.raises(httpx.TransportError):
            await reading
        with pytest.raises(httpx.ConnectError):
            await body_of(client)
    assert len(client.heads) == 1
    end.set()


async def test_closing_does_not_wait_for_a_server_that_reads_nothing(monkeypatch):
    monkeypatch.setattr(aiohttp_transport, "_LINGER_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        client = StreamingClient(httpx.URL(f"http://127.0.0.1:{frozen.getsockname()[1]}"))
        sending = asyncio.create_task(client.post_stream("/go", "x" * (32 << 20)))
        accepted, _ = await asyncio.to_thread(frozen.accept)
        with accepted:
            await asyncio.to_thread(accepted.recv, 1)
            await client.aclose()
            with pytest.raises(httpx.ConnectError):
                await sending


async def test_a_redirect_is_not_followed_so_the_key_goes_nowhere_else():
    moved = b"HTTP/1.1 307 X\r\nlocation: /elsewhere\r\ncontent-length: 0\r\n\r\n"
    async with client_of(moved, key="secret") as client:
        assert (await client.post_stream("/go", {})).status_code == 307
        assert (await client.post("/go", json={})).status_code == 307
    assert len(client.heads) == 2


async def test_a_compressed_reply_is_decoded_once():
    async with client_of(OK + b"content-encoding: gzip\r\n\r\n" + gzip.compress(b"a")) as client:
        assert await body_of(client) == b"a"
        assert (await client.post("/go", json={})).content == b"a"


async def test_a_key_that_cannot_be_sent_is_not_quoted():
    async with client_of(WHOLE, key="torn\r\nsecret") as client:
        with pytest.raises(httpx.LocalProtocolError) as caught:
            await body_of(client)
    assert "secret" not in str(caught.value)


async def test_a_connection_waits_for_a_free_descriptor(monkeypatch):
    async with client_of(WHOLE) as client:
        failures = [OSError(errno.EMFILE, "Too many open files")]

        class Scarce(socket.socket):
            def __init__(self, *arguments, **options):
                if failures:
                    raise failures.pop()
                super().__init__(*arguments, **options)

        monkeypatch.setattr(socket, "socket", Scarce)
        assert await body_of(client) == b"a"
        assert not failures


@pytest.mark.parametrize("variable", ["http_proxy", "all_proxy"])
async def test_a_proxy_is_used_for_other_hosts_and_never_for_loopback(variable, monkeypatch):
    for name in ("http_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    async with client_of(WHOLE) as proxy:
        monkeypatch.setenv(variable, f"u:p@127.0.0.1:{proxy.base_url.port}")
        async with client_of(WHOLE) as local:
            assert await body_of(local) == b"a"
        assert not proxy.heads
        async with StreamingClient(httpx.URL("http://engine.invalid")) as far:
            assert await body_of(far) == b"a"
    assert proxy.heads[0].startswith(b"POST http://engine.invalid/go ")
    assert b"Proxy-Authorization: Basic dTpw\r\n" in proxy.heads[0]

    monkeypatch.setenv(variable, "socks5://127.0.0.1")
    with pytest.raises(errors.InvalidConfig, match="NO_PROXY"):
        StreamingClient(httpx.URL("http://engine.invalid"))
    monkeypatch.setenv("no_proxy", ".invalid")
    await StreamingClient(httpx.URL("http://engine.invalid")).aclose()


async def test_a_certificate_is_checked_against_ssl_cert_file(tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    async with client_of(WHOLE, tls=tls) as client:
        with pytest.raises(httpx.ConnectError, match="certificate verify failed"):
            await body_of(client)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    async with client_of(WHOLE, tls=tls) as client:
        assert await body_of(client) == b"a"
