import pytest

from cog_llm import LLM
from cog_llm.batch import runner
from tests.support.processes import eventually
from tests.support.scripted_triton import ScriptedTriton

from .support import Batch


@pytest.fixture(scope="package")
async def _running(tiny_model):
    async with ScriptedTriton() as triton, LLM(tiny_model, engine_url=triton.url) as llm:
        yield triton, llm


@pytest.fixture
async def batch(_running, monkeypatch):
    """Runs the command in process, through the whole pipeline, over an engine that echoes."""
    monkeypatch.setattr(runner, "RETRY_SECONDS", 0)
    batch = Batch(*_running)
    # After a test that broke the engine, a canary is still to come, and would count as a request.
    await eventually(lambda: batch.llm.healthy)
    return batch
