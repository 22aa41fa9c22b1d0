"""The pipeline behind every front end."""

import asyncio
import contextlib
import os
from typing import Any, Self

from .config import Settings, load_settings
from .config.load import ConfigFile, with_changes
from .errors import EngineStopped, InvalidConfig, PromptTooLong
from .request.inputs import Inputs
from .request.results import Completion
from .runtime.choice import check_machine, create_engine, with_model
from .runtime.gate import Gate
from .runtime.generation import Generation, Pipeline, Stream
from .runtime.planning import load_tokenizer, make_planner
from .runtime.prepare import prepare_model
from .runtime.supervisor import Supervisor
from .system.log import logger, phase
from .text.chat import ChatEncoder
from .weights.model import Model

# The engine's first prompt of several tokens is slow, so no caller should be the one to send it.
_WARM_UP = {
    "prompt_template": "Hello, how are you?",
    "system_prompt": "",
    "max_tokens": 2,
    "temperature": 0,
}
# This proves the key and the model's name. Many APIs have only chats, and a least max_tokens.
_REMOTE_WARM_UP = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16}
_FIXED = frozenset({"engine_url", "max_concurrency", "max_queue", "api_key"})


class LLM:
    """A language model, with the engine that runs it.

    ::

        async with LLM(model="HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
            async for text in llm.stream("Why is the sky blue?", max_tokens=100):
                print(text, end="")

    Keyword arguments are settings, and override the environment and the config file. `config`
    names that file, or is False to read none.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Settings | None = None,
        *,
        config: ConfigFile = None,
        **settings: Any,
    ) -> None:
        if not isinstance(model, Settings):
            model = load_settings({"model": model, **settings}, config=config)
        elif settings or config is not None:
            raise TypeError("Give either a Settings object or keyword arguments.")
        self.settings = with_model(model)
        self._pipeline: Pipeline | None = None
        self._one_reload = asyncio.Lock()
        self._swap: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Get the weights, start the engine, and prove that it generates."""
        if self._pipeline:
            return
        with phase("Ready"):
            self._pipeline = await _load(await _prepare(self.settings), self.settings)

    async def reload(self, model: str | os.PathLike[str], **settings: Any) -> None:
        """Swap in other weights once the running requests have finished. New ones wait.

        If the weights fail to load, the old ones come back and the error is raised. Keyword
        arguments change the settings that go with the weights, such as `revision`.
        """
        if self.settings.engine_url:
            raise InvalidConfig("reload cannot reach the server at engine_url. Restart that.")
        if fixed := sorted(settings.keys() & _FIXED):
            raise InvalidConfig(f"reload cannot change {fixed[0]}. Start another LLM for that.")
        async with self._one_reload:
            pipeline = self.pipeline
            wanted = with_changes(self.settings, {"model": model, **settings})
            with phase("Reloaded"):
                weights = await _prepare(wanted)  # while the old ones still serve
                self._swap = asyncio.create_task(self._swap_in(self.pipeline, weights, wanted))
                try:
                    await asyncio.wait([self._swap])
                except asyncio.CancelledError:
                    await asyncio.wait([self._swap])  # half done, it would leave no engine
                    raise
                if self._swap.cancelled() or self._pipeline is not pipeline:
                    raise EngineStopped("The model was stopped while it was being reloaded.")
                self._swap.result()

    async def _swap_in(self, pipeline: Pipeline, model: Model, settings: Settings) -> None:
        async with pipeline.gate.shut():
            old = pipeline.supervisor
            await old.stop()  # two would not fit on a GPU
            try:
                new = await _load(model, settings)
            except Exception as error:
                logger.error("The new weights failed, so the old ones come back. %s", error)
                pipeline.supervisor = Supervisor(old.engine, pipeline.settings)
                await pipeline.supervisor.start()
                raise
            self.settings = pipeline.settings = settings
            pipeline.model, pipeline.planner, pipeline.supervisor = (
                model,
                new.planner,
                new.supervisor,
            )

    async def close(self) -> None:
        """Stop the engine. Streams that are still running end with a coded error."""
        pipeline, self._pipeline = self._pipeline, None
        if self._swap and self._swap.cancel():
            await asyncio.wait([self._swap])
        if pipeline:
            await pipeline.supervisor.stop()

    @property
    def healthy(self) -> bool:
        """True during a restart or a reload too, since requests then wait and are served."""
        pipeline = self._pipeline
        return pipeline is not None and (pipeline.gate.is_shut or pipeline.supervisor.healthy)

    def stream(self, prompt: str | None = None, **inputs: Any) -> Stream:
        """Stream a reply. The inputs are those of the Cog predictor."""
        return Stream(Generation(self.pipeline, self.pipeline.read({"prompt": prompt, **inputs})))

    async def generate(self, prompt: str | None = None, **inputs: Any) -> Completion:
        """Return a whole reply."""
        async with self.stream(prompt, **inputs) as stream:
            async for _ in stream:
                pass
        return stream.result

    @property
    def pipeline(self) -> Pipeline:
        """The running parts, for this package's own front ends."""
        if self._pipeline is None:
            raise EngineStopped(
                "The model has not started, or has stopped. Wait until it is ready; in Python, use "
                "`async with LLM(...) as llm`."
            )
        return self._pipeline


async def _prepare(settings: Settings) -> Model:
    await asyncio.to_thread(check_machine, with_model(settings))
    with phase("Weights ready"):
        return await prepare_model(settings)


async def _load(model: Model, settings: Settings) -> Pipeline:
    engine = await asyncio.to_thread(create_engine, settings, model)
    supervisor = Supervisor(engine, settings)
    try:
        chat = await _start_both(supervisor, model, settings)
        planner = make_planner(engine, chat, model, settings)
        gate = Gate(settings.max_concurrency, settings.max_queue)
        pipeline = Pipeline(settings, model, planner, supervisor, gate)
        first = Generation(pipeline, Inputs.parse(_WARM_UP if chat else _REMOTE_WARM_UP))
        with phase("Warmed up"), contextlib.suppress(PromptTooLong):
            async for _ in first.batches():
                pass
    except BaseException:
        await supervisor.stop()
        raise
    return pipeline


async def _start_both(
    supervisor: Supervisor, model: Model, settings: Settings
) -> ChatEncoder | None:
    """Each takes seconds, and the engine takes them in another process."""
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(supervisor.start())
            chat = group.create_task(asyncio.to_thread(load_tokenizer, model, settings))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
    return chat.result()
