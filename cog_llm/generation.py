"""One request on its way through the pipeline, and the stream that its caller reads.

A task of its own reads the engine, decodes and matches stops. So the engine's slot is freed as
soon as the reply ends, however slowly it is read, and what waits for the reader is at most the
reply. A reader that falls behind gets all that has arrived as one chunk.
"""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Self

from .config import Settings
from .engines.base import Event
from .engines.supervisor import Supervisor
from .errors import EngineStopped
from .gate import Gate
from .inputs import Inputs
from .log import logger
from .planning import Plan, Planner
from .text.reply import FinishReason

# Tokenising more than this takes milliseconds, which other streams should not wait for.
_INLINE_BYTES = 2048


@dataclass(frozen=True, slots=True)
class Completion:
    text: str
    finish_reason: FinishReason
    input_token_count: int
    output_token_count: int
    seed: int
    time_to_first_token: float
    total_time: float

    @property
    def tokens_per_second(self) -> float:
        return self.output_token_count / self.total_time

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Pipeline:
    settings: Settings
    planner: Planner
    supervisor: Supervisor
    gate: Gate


class Generation:
    def __init__(self, pipeline: Pipeline, inputs: Inputs) -> None:
        self.inputs = inputs
        self.plan: Plan | None = None
        self.result: Completion | None = None
        self._pipeline = pipeline
        self._texts: list[str] = []
        self._news = asyncio.Event()
        self._started = self._first_token = 0.0

    async def chunks(self) -> AsyncGenerator[str, None]:
        self._started = time.monotonic()
        self._pipeline.gate.enter()
        task = asyncio.create_task(self._run())
        task.add_done_callback(self._on_done)
        taken = 0
        try:
            while taken < len(self._texts) or not task.done():
                if taken < len(self._texts):
                    text, taken = "".join(self._texts[taken:]), len(self._texts)
                    yield text
                else:
                    self._news.clear()
                    await self._news.wait()
            if task.cancelled():
                raise EngineStopped("The model is shutting down. Send the request elsewhere.")
            task.result()
        finally:
            if task.cancel():
                await asyncio.wait([task])

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._pipeline.gate.leave()
        self._news.set()
        if not task.cancelled():
            task.exception()  # a reader that has left will not ask for it

    async def _run(self) -> None:
        pipeline, inputs = self._pipeline, self.inputs
        if inputs.text_bytes + sum(map(len, inputs.stop)) > _INLINE_BYTES or inputs.json_schema:
            plan = await asyncio.to_thread(pipeline.planner.plan, inputs)
        else:
            plan = pipeline.planner.plan(inputs)
        self.plan = plan
        if pipeline.settings.log_prompts:
            logger.info("Formatted prompt: %r", plan.prompt.text)
        events = pipeline.supervisor.generate(plan.request)
        async with pipeline.gate.slot(), aclosing(events):
            async for event in events:
                self._take(plan, event)
                if plan.reply.finish_reason:
                    break
        self._finish(plan)

    def _take(self, plan: Plan, event: Event) -> None:
        reply = plan.reply
        for token_id in event.ids:
            if not reply.token_count:
                self._first_token = time.monotonic()
            if text := reply.feed(token_id):
                self._texts.append(text)
                self._news.set()
            if reply.finish_reason:
                return

    def _finish(self, plan: Plan) -> None:
        reply = plan.reply
        if reply.finish_reason is None and (held := reply.finish("stop")):
            self._texts.append(held)
        assert reply.finish_reason
        self.result = result = Completion(
            text="".join(self._texts),
            finish_reason=reply.finish_reason,
            input_token_count=len(plan.prompt.ids),
            output_token_count=reply.token_count,
            seed=plan.seed,
            time_to_first_token=self._first_token - self._started,
            total_time=time.monotonic() - self._started,
        )
        if self.inputs.log_performance_metrics or self._pipeline.settings.log_performance_metrics:
            logger.info("Tokens processed: %d", result.output_token_count)
            logger.info("Serverside tokens per second: %.2f", result.tokens_per_second)
            logger.info("Serverside execution time: %.2f seconds", result.total_time)
            logger.info("Serverside time to first token: %.2f seconds", result.time_to_first_token)


class Stream:
    """A reply's text, in chunks. Closing or dropping the stream cancels the request."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._chunks = generation.chunks()

    @property
    def result(self) -> Completion:
        """The whole reply with its counts, once the stream has ended."""
        if self._generation.result is None:
            raise RuntimeError("The stream has not ended. Read it to its end first.")
        return self._generation.result

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        return await anext(self._chunks)

    async def aclose(self) -> None:
        await self._chunks.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()
