"""What we make up for in Cog's worker, against the real one."""

import asyncio
import contextlib
import os
import signal
from pathlib import Path

import pytest

from tests.support.cog_client import CogClient, first_output, rest_of
from tests.support.processes import Server, descendants, eventually

pytestmark = pytest.mark.slow

# It goes on past its first chunk only once the test makes the file `go`.
WAITING = """\
import asyncio, pathlib
import cog, coglet
{preamble}

class Predictor(cog.BaseRunner):
    @cog.concurrent(max=32)
    @cog.streaming
    async def run(self, name: str = cog.Input(default="a")) -> cog.AsyncConcatenateIterator[str]:
        (running := pathlib.Path("running", name)).touch()
        try:
            yield name
            while not pathlib.Path("go").exists():
                await asyncio.sleep(0.02)
            yield "!"
        finally:
            running.unlink()
"""


def serve(preamble="from cog_llm import LLM"):
    Path("cog.yaml").write_text("run: model.py:Predictor")
    Path("model.py").write_text(WAITING.format(preamble=preamble))
    Path("running").mkdir()
    return Server("--api", "cog")


def running():
    return sorted(path.name for path in Path("running").iterdir())


async def streams(server):
    """Whether the first chunk comes before the reply may end. Cog sends its events in order."""
    cog = CogClient(server.url)
    async with cog.stream() as events:
        first = asyncio.create_task(first_output(events))
        await eventually(running)
        has_come = bool((await asyncio.wait([first], timeout=2))[0])
        Path("go").touch()
        assert await first + (await rest_of(events))[0] == "a!"
    return has_come


async def test_a_predictor_that_only_imports_cog_llm_streams():
    with serve() as server:
        assert await streams(server)
        assert "left to Cog" not in server.log


async def test_the_workaround_is_still_needed():
    with serve("") as server:
        assert not await streams(server), "Cog streams by itself: remove cog/streaming.py"


@pytest.mark.parametrize(
    "change",
    [
        "coglet.__version__ = '0.24.0'; import cog_llm",
        "del coglet.CancelationException; import cog_llm",
        "import cog_llm; from cog_llm.cog import streaming as s\n"
        "s._submit_and_hear_cancel = s._submit",
    ],
)
async def test_where_cog_has_changed_the_reply_comes_whole_with_a_warning(change):
    with serve(change) as server:
        Path("go").touch()
        prediction = await CogClient(server.url).predict()
        assert prediction["output"] == ["a", "!"]
        assert "streaming is left to Cog" in server.log + prediction["logs"]


# Each holds Cog's thread at one moment of a prediction's start, until Cog interrupts it.
HOLDING = """\
import concurrent.futures, time, typing
from cog_llm.cog import streaming

def hold(owner, name):
    function = getattr(owner, name)
    def held(*arguments):
        result = function(*arguments)
        if pathlib.Path("hold").exists():
            try:
                pathlib.Path("hold").rename("held")
                while True:
                    time.sleep(0.01)
            finally:
                pathlib.Path("held").unlink()
        return result
    setattr(owner, name, held)
"""


@pytest.mark.parametrize("moment", ["typing, 'get_type_hints'", "streaming, '_submit'"])
async def test_a_cancel_before_cog_has_the_future_stops_the_prediction(moment):
    with serve(f"{HOLDING}hold({moment})") as server:
        cog = CogClient(server.url)
        for how in ("cancel", "hang-up"):
            Path("hold").touch()
            async with cog.stream(how) as events:
                await eventually(Path("held").exists)
                if how == "cancel":
                    await cog.http.post("/predictions/cancel/cancel")
                    assert (await rest_of(events))[0] == ""
            await eventually(lambda: not Path("held").exists())
            await assert_only_new_predictions_run(cog)


async def assert_only_new_predictions_run(cog):
    """Some of these run on the thread that was interrupted."""
    async with contextlib.AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(cog.stream(name=name)) for name in "bcd"]
        assert [await first_output(events) for events in streams] == ["b", "c", "d"]
        assert running() == ["b", "c", "d"]
    await eventually(lambda: not running())


async def test_the_server_exits_when_its_worker_dies():
    with serve() as server:
        (worker,) = [p for p in descendants(server.pid) if "_run_worker" in " ".join(p.cmdline())]
        os.kill(worker.pid, signal.SIGKILL)
        await eventually(lambda: server.process.poll() is not None)
        assert server.process.returncode == 1
        assert "E2004 EngineUnhealthy: Cog's worker died" in server.log
