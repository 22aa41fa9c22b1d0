"""The generations behind one HTTP request, run together and cancelled together."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from ...request.results import Completion, Item
from ...runtime.generation import Generation, Pipeline
from ...runtime.prompts import Prompt
from ..http.metrics import Metrics


@dataclass(frozen=True, slots=True)
class Update:
    index: int
    items: list[Item]
    result: Completion | None = None  # set in a choice's last update


class Choices:
    def __init__(self, generations: list[Generation], per_prompt: int, metrics: Metrics) -> None:
        self.generations = generations
        self.prompts: list[Prompt] = []
        self._per_prompt = per_prompt
        self._metrics = metrics

    @classmethod
    async def prepare(
        cls,
        pipeline: Pipeline,
        metrics: Metrics,
        inputs_by_prompt: Sequence[Mapping[str, Any]],
        defaults: Mapping[str, Any],
        per_prompt: int = 1,
    ) -> "Choices":
        """Check and tokenise every prompt, so that a bad one is refused before anything runs."""
        pipeline.gate.check_room(len(inputs_by_prompt) * per_prompt)
        choices = cls([], per_prompt, metrics)
        for given in inputs_by_prompt:
            inputs = pipeline.read(given, defaults)
            for offset in range(per_prompt):
                seed = None if inputs.seed is None else (inputs.seed + offset) % 2**64
                generation = Generation(pipeline, replace(inputs, seed=seed))
                generation.on_tokens = metrics.count_tokens
                choices.generations.append(generation)
                choices.prompts.append((await generation.plan()).prompt)
                await asyncio.sleep(0)  # a thousand short prompts add up
        return choices

    async def updates(self) -> AsyncGenerator[Update, None]:
        """One choice's failure ends them all."""
        # With room for one, a slow client leaves the rest in each generation, to be sent as one.
        queue: asyncio.Queue[Update | Exception] = asyncio.Queue(1)
        tasks = [asyncio.create_task(self._relay(n, queue)) for n in range(len(self.generations))]
        running = len(tasks)
        try:
            while running:
                update = await queue.get()
                if isinstance(update, Exception):
                    raise update
                running -= update.result is not None
                yield update
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def results(self) -> list[Completion]:
        async with aclosing(self.updates()) as updates:
            found = {update.index: update.result async for update in updates if update.result}
        return [found[index] for index in sorted(found)]

    def usage(self, *, counts_output: bool = True) -> dict[str, int]:
        counts = [generation.usage for generation in self.generations]
        tokens_in = sum(count for count, _ in counts[:: self._per_prompt])
        tokens_out = sum(count for _, count in counts) if counts_output else 0
        return {
            "prompt_tokens": tokens_in,
            "completion_tokens": tokens_out,
            "total_tokens": tokens_in + tokens_out,
        }

    async def _relay(self, index: int, queue: asyncio.Queue[Update | Exception]) -> None:
        generation, ending = self.generations[index], "cancelled"
        try:
            async with aclosing(generation.batches()) as batches:
                async for batch in batches:
                    await queue.put(Update(index, batch))
            assert generation.result
            ending = generation.result.finish_reason
            await queue.put(Update(index, [], generation.result))
        except Exception as error:  # noqa: BLE001 - the reader raises it
            ending = "error"
            await queue.put(error)
        finally:
            self._metrics.count_ending(ending, generation.usage[0])
