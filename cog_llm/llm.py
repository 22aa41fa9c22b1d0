"""The pipeline behind every front end."""

import asyncio
import contextlib
import os
from typing import Any, Self

from .config import Settings, load_settings
from .config.load import ConfigFile
from .engines.choice import check_machine, create_engine, with_model
from .engines.supervisor import Supervisor
from .errors import EngineStopped, PromptTooLong
from .gate import Gate
from .generation import Generation, Pipeline, Stream
from .inputs import Inputs
from .log import phase
from .planning import load_tokenizer, make_planner
from .results import Completion
from .text.chat import ChatEncoder
from .weights.model import Model
from .weights.prepare import prepare_model

# The engine's first prompt of several tokens is slow, so no caller should be the one to send it.
_WARM_UP = {
    "prompt_template": "Hello, how are you?",
    "system_prompt": "",
    "max_tokens": 2,
    "temperature": 0,
}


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

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Get the weights, start the engine, and prove that it generates."""
        if self._pipeline:
            return
        settings = self.settings
        with phase("Ready"):
            await asyncio.to_thread(check_machine, settings)
            with phase("Weights ready"):
                model = await prepare_model(settings)
            engine = await asyncio.to_thread(create_engine, settings, model)
            supervisor = Supervisor(engine, settings)
            try:
                chat = await _start_both(supervisor, model, settings)
                planner = make_planner(engine, chat, model, settings)
                gate = Gate(settings.max_concurrency, settings.max_queue)
                pipeline = Pipeline(settings, model, planner, supervisor, gate)
                with phase("Warmed up"), contextlib.suppress(PromptTooLong):
                    async for _ in Generation(pipeline, Inputs.parse(_WARM_UP)).batches():
                        pass
            except BaseException:
                await supervisor.stop()
                raise
        self._pipeline = pipeline

    async def close(self) -> None:
        """Stop the engine. Streams that are still running end with a coded error."""
        pipeline, self._pipeline = self._pipeline, None
        if pipeline:
            await pipeline.supervisor.stop()

    @property
    def healthy(self) -> bool:
        return self._pipeline is not None and self._pipeline.supervisor.healthy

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


async def _start_both(supervisor: Supervisor, model: Model, settings: Settings) -> ChatEncoder:
    """Each takes seconds, and the engine takes them in another process."""
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(supervisor.start())
            chat = group.create_task(asyncio.to_thread(load_tokenizer, model, settings))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
    return chat.result()
