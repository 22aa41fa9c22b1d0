"""Reading replies: several together, or the text of one."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial

from ..errors import EngineStopped
from ..request.events import EndEvent, Event, ReasoningEvent, TextEvent
from ..request.results import Completion, Prompt, usage
from .generation import Bypass, Generation, Observer
from .pipeline import Submission


class Replies:
    """`n` replies to each of some prompts, which run together and are cancelled together.

    Reply `i` is sample `i % n` of prompt `i // n`. Nothing runs until they are read.
    """

    def __init__(
        self,
        submissions: Sequence[Submission],
        n: int = 1,
        observer: Observer | None = None,
        *,
        wait: bool = False,
    ) -> None:
        self.prompts: list[Prompt] = []  # of each reply, once they are planned
        self._submissions = submissions
        self._n = n
        self._wait = wait
        self._limiter = submissions[0].pipeline.limiter
        self._generations = [
            Generation(submissions[index // n], index, index % n, observer)
            for index in range(len(submissions) * n)
        ]

    async def plan(self) -> None:
        """Tokenise every prompt, so that a bad one is refused before anything runs.

        It pauses around each. A thousand short prompts add up, and a burst costs less when its
        requests take each stage together, while that code is in the processor's caches.
        """
        for submission in self._submissions:
            await asyncio.sleep(0)
            await self._limiter.until_open()
            self.prompts += [(await submission.plan()).prompt] * self._n
        await asyncio.sleep(0)

    async def events(self) -> AsyncGenerator[Event, None]:
        """One reply's failure ends them all."""
        async with aclosing(self.batches()) as batches:
            async for batch in batches:
                for event in batch:
                    yield event

    async def batches(self, bypass: Bypass | None = None) -> AsyncGenerator[list[Event], None]:
        """The same, with those that are ready together, for a front end to send at once.

        Waking the reader costs more than sending a piece of text. So while it has nothing else to
        read, text is offered to `bypass`, which must not raise.
        """
        news: dict[Generation, None] = {}  # a set that keeps its order
        ended: set[Generation] = set()  # and their places at the gate are free
        loop = asyncio.get_running_loop()
        arrived = loop.create_future()

        def wake(generation: Generation) -> None:
            news[generation] = None
            if not arrived.done():
                arrived.set_result(None)

        def tell(generation: Generation) -> None:
            if arrived.done() or not (bypass and generation.hand_over(bypass)):
                wake(generation)

        def on_done(generation: Generation, task: asyncio.Task[None]) -> None:
            self._limiter.leave()
            ended.add(generation)
            wake(generation)
            if not task.cancelled():
                task.exception()  # a reader that has left will not ask for it

        self._limiter.enter(len(self._generations), wait=self._wait)
        tasks = {g: asyncio.create_task(g.run(tell)) for g in self._generations}
        for generation, task in tasks.items():
            task.add_done_callback(partial(on_done, generation))
        try:
            while tasks:
                if not news:
                    await (arrived := loop.create_future())
                del news[generation := next(iter(news))]
                is_done = generation in ended
                batch = generation.take()
                if batch:
                    yield batch
                if is_done:
                    task = tasks.pop(generation)
                    if task.cancelled():
                        raise EngineStopped(
                            "The model is shutting down. Send the request elsewhere."
                        )
                    task.result()
        finally:
            cancelled = [task for task in tasks.values() if task.cancel()]
            if cancelled:
                await asyncio.wait(cancelled)

    async def results(self) -> list[Completion]:
        async with aclosing(self.batches()) as batches:
            ends = {e.index: e.result async for b in batches for e in b if isinstance(e, EndEvent)}
        return [ends[index] for index in sorted(ends)]

    def result(self, index: int) -> Completion | None:
        return self._generations[index].result

    def usage(self) -> dict[str, int]:
        """The tokens so far. A prompt counts once, however many replies it gets."""
        tokens_in = sum(generation.tokens_in for generation in self._generations[:: self._n])
        return usage(tokens_in, sum(generation.tokens_out for generation in self._generations))

    def reasoning_tokens(self) -> int:
        return sum(generation.reasoning_tokens for generation in self._generations)


class Stream:
    """A reply's text, in chunks. Closing or dropping the stream cancels the request."""

    def __init__(self, replies: Replies) -> None:
        self._replies = replies
        self._events = replies.events()

    @property
    def result(self) -> Completion:
        """The whole reply with its counts, once the stream has ended."""
        result = self._replies.result(0)
        if result is None:
            raise RuntimeError("The stream has not ended. Read it to its end first.")
        return result

    def events(self) -> AsyncGenerator[Event, None]:
        """The rest of the reply as typed events, which tell thought, answer and calls apart."""
        return self._events

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> str:
        while True:
            event = await anext(self._events)
            if isinstance(event, TextEvent | ReasoningEvent) and event.inline:
                return event.inline

    async def aclose(self) -> None:
        await self._events.aclose()

    async def __aenter__(self) -> "Stream":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()
