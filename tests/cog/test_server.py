"""The real Cog server, over real Triton, with the real model."""

import asyncio
import contextlib
import json

import pytest

from cog_llm.config import load_settings
from cog_llm.loading.prepare import prepare_model
from tests import reference
from tests.support import SMOLLM2
from tests.support.cog_client import CogClient, first_output, rest_of
from tests.support.processes import (
    Server,
    descendants,
    eventually,
    listening,
    logged_requests,
)

pytestmark = pytest.mark.slow

GREEDY = list(reference.load("smollm2.json").values())
ENDLESS = {"prompt": "Tell me a story.", "max_tokens": 8000, "min_tokens": 8000}


def greedy(row):
    return {"prompt": row["prompt"], "max_tokens": row["max_tokens"], "temperature": 0}


@pytest.fixture(scope="module")
async def server():
    await prepare_model(load_settings({"model": SMOLLM2}))  # so the start needs no network
    # Nothing listens on this port, so any request that a proxy variable diverts will fail.
    proxies = dict.fromkeys(("HTTP_PROXY", "http_proxy", "ALL_PROXY"), "http://127.0.0.1:9")
    arguments = ("--api", "cog", "--model", SMOLLM2, "--launcher", "mpirun", "--log-level", "debug")
    with Server(*arguments, env=proxies | {"NO_PROXY": "", "no_proxy": ""}) as running:
        yield running


@pytest.fixture
async def cog(server):
    client = CogClient(server.url)
    async with client.http:
        yield client


def count(server, what):
    return len(logged_requests(server.log, what, ENDLESS["max_tokens"]))


@contextlib.asynccontextmanager
async def one_is_cancelled(server):
    """The engine logs that only for a request that it takes out before its end."""
    before = count(server, "cancelled")
    yield
    await eventually(lambda: count(server, "cancelled") > before)


async def test_a_json_prediction_has_the_text_the_metrics_and_the_logs(cog):
    row = GREEDY[0]
    prediction = await cog.predict(**greedy(row), seed=0)
    assert "".join(prediction["output"]) == row["text"]
    metrics = prediction["metrics"]
    for name in ("input_token_count", "output_token_count", "finish_reason"):
        assert metrics[name] == row[name]
    assert 0 < metrics["time_to_first_token"] < metrics["predict_time"]
    assert metrics["tokens_per_second"] > 0
    assert "Random seed used: `0`" in prediction["logs"]
    assert f"Finish reason: {row['finish_reason']}" in prediction["logs"]
    assert row["prompt"] not in prediction["logs"]


async def test_chunks_are_sent_while_the_reply_is_still_being_generated(cog):
    async with cog.stream(**greedy(GREEDY[0])) as events:
        seen = [event async for event in events]
    names = [name for name, _ in seen]
    # The metrics are recorded once the reply has ended.
    assert names[: names.index("metric")].count("output") > 5
    assert "".join(data["chunk"] for name, data in seen if name == "output") == GREEDY[0]["text"]
    assert (names[-1], seen[-1][1]["status"]) == ("completed", "succeeded")


async def test_eight_at_once_each_get_the_text_of_transformers(cog):
    rows = (GREEDY * 2)[:8]
    replies = await asyncio.gather(*(cog.text(**greedy(row)) for row in rows))
    assert replies == [row["text"] for row in rows]


async def test_lists_and_objects_arrive(cog):
    row = GREEDY[0]
    chat = [{"role": "user", "content": row["prompt"]}]
    text = await cog.text(messages=chat, temperature=0, stop=[","], chat_template_kwargs={"a": 1})
    assert text == row["text"].partition(",")[0]
    for schema in ({"enum": ["red"]}, '{"enum":["red"]}'):
        assert json.loads(await cog.text(prompt="A colour?", json_schema=schema)) == "red"


async def test_stops_as_a_list_and_a_tool_choice_as_an_object_are_taken(cog):
    row = GREEDY[0]
    text = await cog.text(prompt=row["prompt"], temperature=0, stop_sequences=[", ", "zzz"])
    assert text == row["text"].partition(", ")[0]
    named = [{"type": "function", "function": {"name": name}} for name in ("first", "second")]
    assert '"second"' in await cog.text(prompt="Hi", tools=named, tool_choice=named[1])


@pytest.mark.parametrize("start", ["https:", "data:"])
async def test_no_chunk_starts_as_a_file_does_for_replicates_client(cog, start):
    # What may begin a stop is held back, and so comes in one chunk.
    inputs = {"prompt": "Hi", "choices": [f"{start}//a"], "stop": [f"{start}//b"]}
    chunks = (await cog.predict(**inputs))["output"]
    assert "".join(chunks) == f"{start}//a"
    assert not [chunk for chunk in chunks if chunk.startswith(start)]


async def test_inputs_as_an_untouched_form_sends_them_ask_for_nothing(cog):
    row = next(row for row in GREEDY if "France" in row["prompt"])
    begun, rest = row["text"].split(" France")
    chat = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": begun}]
    blank = {"choices": [], "regex": "", "logit_bias": {}, "continue_final_message": False}
    variables = {"chat_template_kwargs": {"continue_final_message": True}}
    assert await cog.text(messages=chat, temperature=0, **blank, **variables) == f" France{rest}"


async def test_a_dropped_client_stops_the_engine(cog, server):
    async with one_is_cancelled(server), cog.stream(**ENDLESS) as events:
        await first_output(events)


async def test_a_client_that_stops_waiting_for_json_stops_the_engine(cog, server):
    admitted = count(server, "admitted")
    async with one_is_cancelled(server):
        request = asyncio.create_task(cog.predict(**ENDLESS))
        await eventually(lambda: count(server, "admitted") > admitted)
        request.cancel()


async def test_the_cancel_route_stops_the_engine(cog, server):
    async with one_is_cancelled(server), cog.stream("doomed", **ENDLESS) as events:
        await first_output(events)
        (await cog.http.post("/predictions/doomed/cancel")).raise_for_status()
        assert (await rest_of(events))[1]["status"] == "canceled"


async def test_a_matched_stop_stops_the_engine(cog, server):
    async with one_is_cancelled(server):
        assert " " not in await cog.text(**ENDLESS, stop_sequences=" ")


@pytest.mark.parametrize(
    ("inputs", "code"),
    [
        ({"prompt": ""}, "E1001 PromptRequired"),
        ({"prompt": "word " * 9000}, "E1002 PromptTooLong"),
        ({"prompt_template": "no field"}, "E1003 BadPromptTemplate"),
        ({"prompt_template": "{prompt} {other}"}, "E1004 PromptTemplateError"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "E1005 ConflictingInputs"),
        ({"prompt": "", "messages": [{"role": "robot"}]}, "E1006 InvalidMessages"),
        (
            {"prompt_template": "{prompt}", "chat_template_kwargs": {"a": 1}},
            "E1007 ChatTemplateError",
        ),
        ({"json_schema": {"type": "nope"}}, "E1008 InvalidSchema"),
        ({"stop": ["a"] * 1000}, "E1009 LimitExceeded"),
        ({"presence_penalty": 1e300}, "E1100 InvalidArgument"),
        ({"min_tokens": 1, "min_new_tokens": 2}, "E1101 InvalidArgumentMinTokens"),
        ({"max_tokens": 1, "max_new_tokens": 2}, "E1102 InvalidArgumentMaxTokens"),
        ({"presence_penalty": 5}, "E1103 UnsupportedOption"),
    ],
    ids=lambda value: value[:5] if isinstance(value, str) else "",
)
async def test_each_user_error_fails_the_prediction_with_its_code(cog, inputs, code):
    prediction = await cog.predict(**{"prompt": "Hi"} | inputs)
    assert prediction["status"] == "failed"
    assert f"{code}: " in prediction["error"]
    assert await cog.health() == "READY"


@pytest.mark.parametrize("inputs", [{"temperature": 6}, {"max_tokens": 0}, {"stop": "x"}])
async def test_cog_validates_inputs_against_the_signature(cog, inputs):
    response = await cog.http.post("/predictions", json={"input": {"prompt": "Hi"} | inputs})
    assert response.status_code == 422


def exposed_programs(server):
    """Return the programs that listen beyond loopback."""
    sockets = listening(descendants(server.pid))
    assert ("tritonserver", "127.0.0.1") in sockets
    return {name for name, address in sockets if address != "127.0.0.1"}


def assert_launched(server, *, by_mpirun):
    (triton,) = descendants(server.pid, "tritonserver")
    assert ("OMPI_COMM_WORLD_RANK" in triton.environ()) == by_mpirun
    assert triton.cpu_affinity() == descendants(server.pid)[0].cpu_affinity()
    assert triton.environ()["OPENVINO_TELEMETRY_OPTOUT"] == "1"


def test_mpirun_pins_no_core_and_alone_listens_beyond_loopback(server):
    assert_launched(server, by_mpirun=True)
    assert exposed_programs(server) <= {"prte", "prterun", "mpirun"}


async def test_a_direct_launch_answers_and_listens_only_on_loopback(tiny_model):
    with Server("--api", "cog", "--model", tiny_model, "--launcher", "direct") as server:
        prediction = await CogClient(server.url).predict(prompt="red", max_tokens=3, min_tokens=3)
        assert prediction["metrics"]["output_token_count"] == 3
        assert_launched(server, by_mpirun=False)
        assert exposed_programs(server) == set()
