"""One request on its way through the pipeline.

A task of its own reads the engine, decodes and matches stops. So the engine's slot is freed as
soon as the reply ends, however slowly it is read, and what waits for the reader is at most the
reply. A reader that falls behind gets all that has arrived at once, and none is woken more often
than `stream_interval`: a chunk costs a front end far more than a token costs us.
"""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from ..config import Settings
from ..engines.base import Event
from ..errors import EngineStopped
from ..request.images import load_images
from ..request.inputs import Inputs
from ..request.results import Completion, Item, TokenLogprob
from ..system.log import logger
from ..text.reply import TokenReply
from ..text.tool_calls import ToolCall, ToolCallParser
from ..text.validation import check_reply
from ..weights.model import Model
from .gate import Gate
from .planning import Plan, Planner, RemotePlanner
from .supervisor import Supervisor

# Tokenising more than this takes milliseconds, which other streams should not wait for.
_INLINE_BYTES = 2048


@dataclass(slots=True)
class Pipeline:
    """A reload replaces every part but the gate, while that is shut."""

    settings: Settings
    model: Model
    planner: Planner | RemotePlanner
    supervisor: Supervisor
    gate: Gate

    def read(self, given: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Inputs:
        """Check a request's inputs. A front end's own `defaults` come below the deployment's."""
        deployed = {"stop": self.settings.stop_sequences, **self.settings.defaults}
        return Inputs.parse(given, {**(defaults or {}), **deployed})


class Generation:
    def __init__(self, pipeline: Pipeline, inputs: Inputs) -> None:
        self.inputs = inputs
        self.result: Completion | None = None
        self.prompt_logprobs: list[TokenLogprob] = []
        # Told of each event's tokens: how many, the seconds they took, and if they are the first.
        self.on_tokens: Callable[[int, float, bool], None] | None = None
        self._pipeline = pipeline
        self._plan: Plan | None = None
        self._planner: object = None  # that made the plan
        self._parser: ToolCallParser | None = None
        self._usage: tuple[int, int] | None = None  # the engine's, where we cannot count
        self._items: list[Item] = []
        self._ids: list[int] = []
        self._unparsed: list[str] = []
        self._news = asyncio.Event()
        self._quiet_until = 0.0
        self._reminder: asyncio.TimerHandle | None = None
        self._started = self._first_token = self._last_token = time.monotonic()

    async def plan(self) -> Plan:
        """Render and tokenise, once for each model. This is where a bad prompt is refused."""
        await self._pipeline.gate.until_open()
        return await self._current_plan()

    async def _current_plan(self) -> Plan:
        inputs, planner, settings = self.inputs, self._pipeline.planner, self._pipeline.settings
        if self._plan is None or self._planner is not planner:
            size = inputs.text_bytes + sum(map(len, inputs.stop))
            if size > _INLINE_BYTES or inputs.json_schema or inputs.tools or inputs.has_images:
                plan = await asyncio.to_thread(planner.plan, inputs)
            else:
                plan = planner.plan(inputs)
            if inputs.has_images:
                await load_images(plan.prompt.messages or (), settings.image_hosts)
            if settings.log_prompts and plan.prompt.text:
                logger.info("Formatted prompt: %r", plan.prompt.text)
            self._plan, self._planner = plan, planner
        return self._plan

    @property
    def usage(self) -> tuple[int, int]:
        """The tokens in and out so far."""
        assert self._plan
        tokens_in, tokens_out = self._usage or (0, 0)
        counted = self._plan.reply.token_count
        return len(
            self._plan.prompt.ids
        ) or tokens_in, counted if self._ids else tokens_out or counted

    async def batches(self) -> AsyncGenerator[list[Item], None]:
        """Yield what has arrived. The first comes with the first token, even if it has no text."""
        self._pipeline.gate.enter()
        task = asyncio.create_task(self._run())
        task.add_done_callback(self._on_done)
        taken = 0
        try:
            while not task.done():
                await self._news.wait()
                self._news.clear()
                if not task.done():
                    batch, taken = self._items[taken:], len(self._items)
                    yield batch
            if task.cancelled():
                raise EngineStopped("The model is shutting down. Send the request elsewhere.")
            if taken < len(self._items) or not task.exception():
                yield self._items[taken:]
            task.result()
        finally:
            if task.cancel():
                await asyncio.wait([task])

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._pipeline.gate.leave()
        if self._reminder:
            self._reminder.cancel()
        self._news.set()
        if not task.cancelled():
            task.exception()  # a reader that has left will not ask for it

    async def _run(self) -> None:
        await self.plan()
        async with self._pipeline.gate.slot():
            plan = await self._current_plan()  # the model may have changed during the wait
            if self.inputs.tools and not plan.request.tools:
                self._parser = ToolCallParser(self.inputs.tools.accepts)
            await self._read(plan)
            if self._parser:
                self._items += self._parser.flush()
            if plan.scores_afterwards:
                await self._score(plan)
        if plan.request.json_schema and plan.reply.ended_by_model:
            schema = json.loads(plan.request.json_schema)
            await asyncio.to_thread(check_reply, "".join(self._unparsed), schema)
        self._finish(plan)

    async def _read(self, plan: Plan) -> None:
        reply, last = plan.reply, Event()
        async with aclosing(self._pipeline.supervisor.generate(plan.request)) as events:
            async for last in events:
                self._usage = last.usage or self._usage
                if last.ids or last.text:
                    if reply.finish_reason:
                        break
                    self._take(plan, last)
                # Only the engine can count a prompt that it tokenised, and may do so at the end.
                if reply.finish_reason and (plan.prompt.ids or self._usage or reply.met_stop):
                    break
        if reply.finish_reason is None:
            reply.ended_by_model = last.finish_reason == "stop" and not last.tool_calls
            self._add(plan, reply.finish(last.finish_reason or "stop"))
            self._items += last.tool_calls

    def _take(self, plan: Plan, event: Event) -> None:
        reply, now = plan.reply, time.monotonic()
        before, count = len(self._items), reply.token_count
        if not isinstance(reply, TokenReply):
            self._add(plan, reply.feed_text(event.text))
        else:
            for index, token_id in enumerate(event.ids):
                self._ids.append(token_id)
                if event.logprobs:
                    logprob = event.logprobs[index]
                    self._items.append(TokenLogprob(token_id, logprob.value, logprob.top))
                if text := reply.feed(token_id):
                    self._add(plan, text)
                if reply.finish_reason:
                    break
        if not count:
            self._first_token = now
        if self.on_tokens:
            self.on_tokens(reply.token_count - count, now - self._last_token, not count)
            self._last_token = now
        # Text goes out together with its log-probs, so it waits if they come afterwards.
        if (not count or len(self._items) > before) and not plan.scores_afterwards:
            if now >= self._quiet_until:
                self._announce()
            elif not self._reminder:
                wait = self._quiet_until - now
                self._reminder = asyncio.get_running_loop().call_later(wait, self._announce)

    def _announce(self) -> None:
        if self._reminder:
            self._reminder.cancel()
        self._reminder = None
        if self._items:  # the first text never waits, even if the first token had none
            self._quiet_until = time.monotonic() + self._pipeline.settings.stream_interval
        self._news.set()

    def _add(self, plan: Plan, text: str) -> None:
        self._unparsed.append(text)
        if self._parser is None:
            self._items.append(text)
            return
        assert self.inputs.tools
        for item in self._parser.feed(text):
            self._items.append(item)
            if isinstance(item, ToolCall) and not self.inputs.tools.parallel:
                plan.reply.finish_reason, plan.reply.ended_by_model = "stop", True
                self._parser = None
                return

    async def _score(self, plan: Plan) -> None:
        scored: list[TokenLogprob] = []
        request = plan.scoring_request(self._ids, self.inputs)
        async with aclosing(self._pipeline.supervisor.generate(request)) as events:
            async for event in events:
                pairs = zip(event.ids, event.logprobs, strict=True)
                scored += [TokenLogprob(i, logprob.value, logprob.top) for i, logprob in pairs]
        if self.inputs.prompt_logprobs:
            first = TokenLogprob(plan.prompt.ids[0], None)  # nothing comes before it
            self.prompt_logprobs = [first, *scored[: -len(self._ids)]]
        self._items += scored[-len(self._ids) :]

    def _finish(self, plan: Plan) -> None:
        reason = plan.reply.finish_reason
        assert reason
        calls = [item for item in self._items if isinstance(item, ToolCall)]
        self.result = result = Completion(
            text="".join(item for item in self._items if isinstance(item, str)),
            finish_reason="tool_calls" if calls and reason == "stop" else reason,
            input_token_count=self.usage[0],
            output_token_count=self.usage[1],
            seed=plan.seed,
            time_to_first_token=self._first_token - self._started,
            total_time=time.monotonic() - self._started,
            tool_calls=calls,
            logprobs=[item for item in self._items if isinstance(item, TokenLogprob)],
            prompt_logprobs=self.prompt_logprobs,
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
        self._batches = generation.batches()

    @property
    def result(self) -> Completion:
        """The whole reply with its counts, once the stream has ended."""
        if self._generation.result is None:
            raise RuntimeError("The stream has not ended. Read it to its end first.")
        return self._generation.result

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> str:
        while True:
            batch = await anext(self._batches)
            if text := "".join([item for item in batch if isinstance(item, str)]):
                return text

    async def aclose(self) -> None:
        await self._batches.aclose()

    async def __aenter__(self) -> "Stream":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()
