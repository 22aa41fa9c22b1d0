"""Bursts of connections, huge bodies and a machine that runs short. All of them must pass."""

import asyncio
import contextlib
import json
import random
import resource
import socket

import httpx
import psutil
import pytest

from cog_llm import errors, limits
from cog_llm.server import connections, parsing
from cog_llm.server.openai import service
from cog_llm.server.streaming import LargeJson
from tests.support.processes import COMMAND, STUB, Server, descendants, eventually, wait_for
from tests.support.scripted_triton import tokens
from tests.support.tiny_tokenizer import EOS

from .support import CHAT, HI, TEXT, error_of, raw_request, samples

SHORT = HI | {"max_tokens": 3, "temperature": 0}
UNFINISHED = raw_request()[:-1]


@pytest.fixture(scope="module")
def server(tiny_model):
    limited = ["prlimit", "--nofile=256:512", *COMMAND]
    with Server("--model", tiny_model, "--max-restarts", 1, command=limited) as running:
        # One test needs its open connection while the server can take no other.
        options = {"timeout": 60, "limits": httpx.Limits(keepalive_expiry=None)}
        running.http = httpx.Client(base_url=running.url, trust_env=False, **options)
        with running.http:
            yield running


@pytest.mark.slow
def test_it_serves_during_and_after_more_connections_than_it_has_descriptors(server):
    assert psutil.Process(server.pid).rlimit(resource.RLIMIT_NOFILE) == (512, 512)
    address = httpx.URL(server.url)
    long = SHORT | {"stream": True, "max_tokens": 3000, "ignore_eos": True}
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(server.http.stream("POST", CHAT, json=long))
        for count in range(700):
            idle = stack.enter_context(socket.create_connection((address.host, address.port)))
            idle.sendall([b"", b"POST /v1", UNFINISHED][count % 3])
        assert server.http.post(CHAT, json=SHORT).status_code == 200
        assert stream.read().endswith(b"data: [DONE]\n\n")
    assert server.http.get("/health").status_code == 200
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_an_engine_that_dies_while_descriptors_are_short_comes_back_after(server):
    process = psutil.Process(server.pid)
    expected = server.http.post(CHAT, json=SHORT).json()["choices"]
    process.rlimit(resource.RLIMIT_NOFILE, (3, 512))
    descendants(server.pid, STUB)[0].kill()
    wait_for(lambda: "It is tried again" in server.log)
    assert error_of(server.http.post(CHAT, json=SHORT))[:2] == (503, "E2004")
    process.rlimit(resource.RLIMIT_NOFILE, (512, 512))
    wait_for(lambda: server.http.get("/health").status_code == 200)
    assert server.http.post(CHAT, json=SHORT).json()["choices"] == expected
    assert len(descendants(server.pid, STUB)) == 1


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connections, "ARRIVAL_SECONDS", 1)
    monkeypatch.setattr(connections, "_SWEEP_SECONDS", 0.05)


async def answer_to(http, data):
    reader, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
    with contextlib.closing(writer):
        writer.write(data)
        return await asyncio.wait_for(reader.read(), 30)


@pytest.mark.slow
async def test_a_request_that_never_arrives_is_closed_and_a_slow_reply_is_not(
    impatient,
    http,
    triton,
):
    triton.script = [go := asyncio.Event(), *tokens(EOS)]
    slow = asyncio.create_task(http.post(CHAT, json=HI))
    await eventually(lambda: triton.open_streams)
    parts = [b"", b"POST /v1", UNFINISHED]
    silence, *answers = await asyncio.gather(*(answer_to(http, part) for part in parts))
    assert silence == b""
    for answer in answers:
        head, _, body = answer.partition(b"\r\n\r\n")
        assert (head.split()[1], json.loads(body)["error"]["code"]) == (b"408", "E1015")
    assert b" 431 " in await answer_to(http, b"GET / HTTP/1.1\r\nx: ".ljust(65_537, b"x"))
    go.set()
    assert (await slow).status_code == 200


@pytest.mark.slow
async def test_a_connection_outlasts_the_time_for_one_request(impatient, http):
    reader, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
    with contextlib.closing(writer):
        for _ in range(2):
            writer.write(b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n")
            assert b" 200 " in await reader.readuntil(b"}")
            assert await answer_to(http, b"") == b""  # so that time has run out for a newer one


async def test_a_client_that_does_not_read_holds_no_slot_and_is_the_first_to_go(
    serve, triton, monkeypatch
):
    monkeypatch.setattr(connections, "_SPARE_CONNECTIONS", 0)
    async with serve(max_concurrency=2, max_queue=0) as http:
        triton.script = [*tokens(300), go := asyncio.Event(), *tokens(EOS)]
        served = await http.sdk.chat.completions.create(**HI, stream=True)
        triton.script = tokens(300, EOS)
        # Each chunk repeats this name, so that the reply is more than the sockets can hold.
        monkeypatch.setattr(service, "model_name", lambda llm: "m" * (16 << 20))
        reader, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
        with contextlib.closing(writer):
            writer.write(raw_request(stream=True))
            await reader.readuntil(b"data: ")
            await eventually(lambda: triton.open_streams == 1)
            assert (await samples(http))["cog_llm_running",] == 1  # over a third connection
            rest = b""
            with contextlib.suppress(ConnectionResetError):
                rest = await reader.read()
            assert b"[DONE]" not in rest
        go.set()
        assert [chunk async for chunk in served][-1].choices[0].finish_reason == "stop"


@pytest.mark.parametrize(
    ("field", "item", "kind"),
    [
        ("prompt", b"[1]", "application/json"),
        ("prompt", b"1", "Application/JSON; charset=UTF-8"),
        ("metadata", b"{}", "application/json"),
        ("metadata", b'""', "application/vnd.api+json"),
    ],
)
async def test_a_body_of_millions_of_values_is_refused(http, field, item, kind):
    items = (item + b",") * (limits.MAX_BODY_VALUES + 1)
    content = b'{"prompt": "a", "%s": [%s1]}' % (field.encode(), items)
    response = await http.post(TEXT, content=content, headers={"content-type": kind})
    assert error_of(response)[:2] == (400, "E1009")


async def test_large_json_is_the_same_in_small_pieces():
    content = {"none": [], "one": [{"é": None}], "text": "é", "ids": list(range(300_000))}
    pieces = [piece async for piece in LargeJson(content).body_iterator]
    assert json.loads(b"".join(pieces)) == content
    assert max(map(len, pieces)) < 100_000


def test_values_are_counted_outside_strings_wherever_the_pieces_fall(monkeypatch):
    rng = random.Random(4)
    monkeypatch.setattr(parsing, "MAX_BODY_VALUES", 5)
    for _ in range(500):
        monkeypatch.setattr(parsing, "_PIECE", rng.randint(1, 9))
        texts = [
            "".join(rng.choices('\\",[a', k=rng.randint(0, 9))) for _ in range(rng.randint(5, 8))
        ]
        data = json.dumps({"a": texts}).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        with pytest.raises(errors.LimitExceeded) if texts[6:] else contextlib.nullcontext():
            assert parsing.parse_object(bytearray(data)) == {"a": texts}


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_choices_with_an_echo_equal_those_asked_for_one_by_one(server, stream):
    def choices(**more):
        body = {"prompt": list(range(10, 410)), "echo": True, "logprobs": 3, "max_tokens": 4}
        response = server.http.post(TEXT, json=body | {"ignore_eos": True, "stream": stream} | more)
        events = response.text.split("data: ")[1:-1] if stream else [response.text]
        found = {}
        for choice in [choice for data in events for choice in json.loads(data)["choices"]]:
            for name, column in (choice["logprobs"] or {}).items():
                found.setdefault(choice["index"], {}).setdefault(name, []).extend(column)
        return [found[index] for index in sorted(found)]

    for seed, together in enumerate(choices(n=3, seed=0)):
        (alone,) = choices(seed=seed)
        assert len(together["tokens"]) == len(together["top_logprobs"]) == 404
        assert (together["tokens"], together["text_offset"]) == (
            alone["tokens"],
            alone["text_offset"],
        )
        assert together["token_logprobs"][1:] == pytest.approx(
            alone["token_logprobs"][1:], abs=1e-3
        )
