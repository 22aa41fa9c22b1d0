"""`cog-llm bench`. What it counts is tested here, and no speed."""

import asyncio
import contextlib
import itertools
import json
import random
from pathlib import Path

import httpx
import pytest

from cog_llm import cli, errors
from cog_llm.bench import report
from cog_llm.bench.load import Level
from cog_llm.bench.samples import Sample
from cog_llm.bench.workload import Workload
from cog_llm.system.net import free_port

from .support import SMOLLM2
from .support.processes import Server, assert_refused, reach_engine, run_cli
from .support.scripted_triton import CUT, HANG, event, tokens
from .support.stand_ins import openai_server

SMALL = ("--input-tokens", 8, "--output-tokens", 6)


async def bench(url, *flags):
    words = ["bench", url, *SMALL, "--json", "out.json", "--force", *flags]
    status = await cli.bench.run(*cli._parse(list(map(str, words))))
    content = json.loads(Path("out.json").read_text())
    assert status == any(level["errors"] for level in content["levels"])
    return content


def counts(content):
    keys = ("requests", "errors", "mean_output_tokens")
    return [tuple(level[key] for key in keys) for level in content["levels"]]


@contextlib.asynccontextmanager
async def serving(routes):
    """Another project's server. A route's function takes the body, and gives status and content."""

    async def serve(reader, writer):
        with contextlib.closing(writer):
            head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
            length = int(head.partition("content-length:")[2].partition("\r")[0] or 0)
            body = json.loads(await reader.readexactly(length) or "{}") | {"head": head}
            status, content = routes.get(head.split()[1], lambda _: (404, {}))(body)
            kind = "text/event-stream" if isinstance(content, bytes) else "application/json"
            writer.write(f"HTTP/1.1 {status} X\r\ncontent-type: {kind}\r\n\r\n".encode())
            writer.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


@pytest.mark.slow
def test_the_command_loads_a_real_cog_server_to_its_last_slot(tiny_model, capsys):
    flags = [*map(str, SMALL), "-c", "1,4", "-n", "12", "--json", "-"]
    with Server("--api", "cog", "--model", tiny_model, "--max-concurrency", 4) as server:
        status = cli.main(["bench", f"{server.url}/predictions", *flags])
    output = capsys.readouterr()
    assert status == 0, output.err
    content = json.loads(output.out)
    assert (content["api"], counts(content)) == ("cog", [(12, 0, 6)] * 2)
    assert "4 streams" in output.err


@pytest.mark.slow
async def test_our_openai_server_and_the_real_triton_behind_it(llm, monkeypatch):
    async with openai_server(llm) as url:
        for flags in (("--rate", 500), ("-c", 3, "--chat")):
            content = await bench(url, "-n", 4, *flags)
            assert (content["api"], counts(content)) == ("openai", [(4, 0, 6)])
    content = await bench(reach_engine(llm, monkeypatch), "-n", 4, "-c", 3)
    assert (content["api"], counts(content)) == ("triton", [(4, 0, 6)])


def test_each_word_is_one_token(tokenizers):
    prompt = next(Workload(input_tokens=2000).prompts())
    assert len(tokenizers["byte-level"].encode(prompt.text)) == 2000


@pytest.mark.parametrize("shared", [0, 20])
async def test_prompts_share_only_the_prefix_asked_for_even_between_runs(triton, shared):
    for _ in range(2):
        await bench(triton.url, "-c", "1,2", "--input-tokens", 30, "--shared-prefix", shared)
    prompts = [tuple(body["input_ids"]) for body in triton.requests]
    assert {len(prompt) for prompt in prompts} == {30}
    assert len(set(prompts)) == len(prompts) == 34
    assert len({prompt[:20] for prompt in prompts}) == (2 if shared else 34)


async def test_tokens_are_counted_and_not_chunks(triton):
    triton.script = [event({"output_ids": ids}) for ids in ([], [1, 2, 3, 4], [], [5, 6])]
    (level,) = (await bench(triton.url, "-c", 2))["levels"]
    assert level["tokens_per_second"] * level["seconds"] == pytest.approx(8 * 6, rel=0.05)


@pytest.mark.slow
async def test_failures_are_reported_and_add_no_tokens(triton, caplog):
    whole = tokens(*range(6))
    faults = [[*tokens(1), CUT], tokens(1), [HANG], [event({"error": "Out of\x1b[2J memory"})]]
    scripts = iter([whole, *faults, whole])
    triton.script = lambda body: next(scripts)
    content = await bench(triton.url, "-c", 1, "-n", 5, "--timeout", 1, "--plot", "plot.png")
    assert counts(content) == [(5, 4, 6)]
    assert len(content["levels"][0]["error_messages"]) == 4
    assert "memory" in caplog.text
    assert "\x1b" not in caplog.text
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


async def test_a_server_without_usage_needs_a_tokenizer(monkeypatch):
    monkeypatch.setenv("COG_LLM_ENGINE_API_KEY", "sk-secret")

    def complete(body):
        assert "authorization: bearer sk-secret" in body["head"]
        if "ignore_eos" in body:
            return 400, {"error": "Unknown field ignore_eos, with the key sk-secret"}
        return 200, event({"choices": [{"text": " red green blue", "finish_reason": "stop"}]})

    models = {"data": [{"id": "a"}, {"id": "b"}]}
    async with serving({"/v1/models": lambda _: (200, models), "/v1/completions": complete}) as url:
        with pytest.raises(errors.NothingToLoad, match="--model"):
            await bench(url)
        with pytest.raises(errors.NothingToLoad, match="ignore_eos, with the key <key>"):
            await bench(url, "--model", "a")
        flags = ("--model", "a", "-i", "ignore_eos=null", "-c", 1)
        with pytest.raises(errors.TokensNotCounted):
            await bench(url, *flags)
        assert counts(await bench(url, *flags, "--tokenizer", SMOLLM2)) == [(8, 0, 3)]


async def test_an_openai_stream_that_is_not_whole_is_a_failure():
    usage = {"prompt_tokens": 8, "completion_tokens": 1}
    start = event({"choices": [{"text": "a"}], "usage": usage})
    end = event({"choices": [{"finish_reason": "stop"}]})
    faults = {
        "ended before the reply did": start,
        "no finish reason": start + b"data: [DONE]\n\n",
        "SSEError": start + end[:-4],
        "TypeError": event({"choices": [{"text": 5}]}) + end,
        "Out of memory": start + event({"error": {"message": "Out of memory"}}) + end,
    }
    replies = iter([start + end, *faults.values()])
    async with serving({"/v1/completions": lambda _: (200, next(replies))}) as url:
        content = await bench(url, "--api", "openai", "-c", 1, "-n", len(faults))
    messages = content["levels"][0]["error_messages"]
    for words, message in zip(faults, messages, strict=True):
        assert words in message


async def test_another_cog_model_gets_only_its_own_inputs_and_need_not_stream():
    def predict(body):
        if "event-stream" in body["head"]:
            return 406, {}
        assert body["input"].keys() == {"prompt", "max_new_tokens", "mood"}
        return 200, {"status": "succeeded", "output": ["a"], "metrics": {"output_token_count": 5}}

    inputs = {"Input": {"properties": {"prompt": {}, "max_new_tokens": {}, "mood": {}}}}
    routes = {
        "/health-check": lambda _: (200, {"status": "READY"}),
        "/openapi.json": lambda _: (200, {"components": {"schemas": inputs}}),
        "/predictions": predict,
    }
    async with serving(routes) as url:
        content = await bench(url, "-c", 2, "-i", "mood=calm")
    assert counts(content) == [(8, 0, 5)]
    assert content["levels"][0]["inter_token_ms"] is None


async def test_streams_hold_their_number_and_a_rate_waits_for_no_reply():
    running = 0
    most = 0
    all_sent = asyncio.Event()

    async def send(wait):
        nonlocal running, most
        running += 1
        most = max(most, running)
        if running == 20:
            all_sent.set()
        await wait()
        running -= 1

    assert len(await Level(3).run(lambda: send(lambda: asyncio.sleep(0)), 20)) == 20
    assert most == 3
    assert len(await Level(rate=10**4).run(lambda: send(all_sent.wait), 20)) == 20


def test_the_figures_of_known_samples():
    good = Sample(10, 14, [11, 11.5, 13.5], [1, 1, 4], tokens_in=9, tokens_out=6)
    bad = Sample(12, 20, [19], [1], tokens_out=1, error="No.")
    level = report.summarise(Level(2), [good, bad])
    assert (level["tokens_per_second"], level["requests_per_second"]) == (0.6, 0.1)
    assert set(level["time_to_first_token_ms"].values()) == {1000}
    assert set(level["inter_token_ms"].values()) == {500}
    assert report.percentiles(n / 1000 for n in range(101)) == {
        "p50": 50,
        "p95": 95,
        "p99": 99,
        "max": 100,
    }
    assert "?" in report.table_row(report.summarise(Level(rate=0.5), [bad]))


def test_every_token_is_placed_in_a_chunk():
    assert Sample(sizes=[4, 5, 20, 3], tokens_out=7).tokens_by_chunk() == [1, 1, 4, 1]
    rng = random.Random(0)
    for chunks, spare in itertools.product(range(1, 12), range(30)):
        sample = Sample(sizes=rng.choices(range(1, 12), k=chunks), tokens_out=chunks + spare)
        assert sum(sample.tokens_by_chunk()) == chunks + spare
        assert min(sample.tokens_by_chunk()) >= 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("-c", "1,x"), "concurrency"),
        (("-c", "0"), "concurrency"),
        (("--rate", "nan"), "rate"),
        (("-c", "1", "--rate", "1"), "not allowed"),
        (("-c", "8", "-n", "2"), "never be reached"),
        (("--shared-prefix", "9"), "cannot exceed"),
        (("--plot", "plot.txt"), "ends in png"),
        (("--plot", "no/such/plot.png"), "E1309"),
        (("-i", "seed"), "name=value"),
        (("--chat",), "token ids"),
    ],
)
async def test_bad_flags_are_refused_before_any_load(triton, flags, message):
    with pytest.raises(errors.UserError, match=message):
        await bench(triton.url, *flags)
    assert not triton.requests


@pytest.mark.slow
async def test_no_server_a_strange_one_and_a_file_in_the_way():
    url = str(httpx.URL(f"http://user:hunter2@127.0.0.1:{free_port()}"))
    Path("config.yaml").write_text("not: [read")
    result = run_cli("bench", url)
    assert_refused(result, "E1500")
    assert "hunter2" not in result.stderr
    Path("mine.json").write_text("mine")
    with pytest.raises(errors.InvalidArgument, match="--force"):
        await cli.bench.run(*cli._parse(["bench", url, "--json", "mine.json"]))
    async with serving({}) as url:
        with pytest.raises(errors.NothingToLoad, match="does not answer as"):
            await bench(url)
