"""One reply on its way from the engine: decoded, cut at stops, and parsed into events.

A task of its own reads the engine. So the engine's slot is freed as soon as the reply ends, however
slowly it is read, and what waits for the reader is at most the reply. A reader that falls behind
gets all the text so far as one event, and none is woken more often than `stream_interval`: a chunk
costs a front end far more than a token costs us.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Protocol

from ..engines.base import Chunk
from ..request.events import EndEvent, Event, StartEvent, TextEvent, ToolCallEvent
from ..request.results import Completion, TokenLogprob
from ..system.log import logger
from ..text.reply import Reply, TokenReply
from ..text.tool_calls import ToolCall, ToolCallParser
from ..text.validation import check_reply
from .pipeline import Submission
from .planning import Plan


class Observer(Protocol):
    def count_tokens(self, count: int, seconds: float, are_first: bool) -> None: ...

    def count_ending(self, reason: str, prompt_tokens: int) -> None: ...


class Generation:
    _reply: Reply

    def __init__(
        self, submission: Submission, index: int, sample: int, observer: Observer | None
    ) -> None:
        self.result: Completion | None = None
        self.tokens_in = self.tokens_out = 0
        self._submission, self._pipeline = submission, submission.pipeline
        self._index, self._sample, self._observer = index, sample, observer
        self._parser: ToolCallParser | None = None
        self._engine_counts = False  # as it must, if it tokenised the prompt
        self._ids: list[int] = []
        self._unparsed: list[str] = []
        self._start = StartEvent(index)
        self._events: list[Event] = []
        self._taken = 0
        self._text: list[str] = []  # with the log-probs, what is not yet in an event
        self._logprobs: list[TokenLogprob] = []
        self._quiet_until = 0.0
        self._reminder: asyncio.TimerHandle | None = None
        self._started = self._first_token = self._last_token = time.monotonic()

    def take(self) -> list[Event]:
        """The events that the reader has not had."""
        self._flush()
        events, self._taken = self._events[self._taken :], len(self._events)
        return events

    async def run(self, wake_reader: Callable[["Generation"], None]) -> None:
        self._wake_reader, gate, ending = wake_reader, self._pipeline.gate, "cancelled"
        try:
            await gate.until_open()
            self.tokens_in = len((await self._submission.plan()).prompt.ids)
            async with gate.slot():
                plan = await self._submission.plan()  # the model may have changed during the wait
                seed = plan.seed(self._sample)
                await self._generate(plan, seed)
            if plan.request.grammar and self._reply.ended_by_model:
                grammar, text = plan.request.grammar, "".join(self._unparsed)
                await asyncio.to_thread(check_reply, text, grammar.kind, grammar.text)
            ending = self._finish(seed).finish_reason
        except Exception:
            ending = "error"
            raise
        finally:
            if self._reminder:
                self._reminder.cancel()
            if self._observer:
                self._observer.count_ending(ending, self.tokens_in)

    async def _generate(self, plan: Plan, seed: int) -> None:
        inputs, request = plan.inputs, replace(plan.request, seed=seed % 2**64)
        self._reply = reply = plan.reply.copy()
        self.tokens_in, chunk = len(plan.prompt.ids), Chunk()
        if inputs.tools and not request.tools:
            self._parser = ToolCallParser(inputs.tools.accepts)
        async with aclosing(self._pipeline.supervisor.generate(request)) as chunks:
            async for chunk in chunks:
                if chunk.usage:
                    self._take_usage(plan, *chunk.usage)
                if chunk.ids or chunk.text:
                    if reply.finish_reason:
                        break
                    self._take(plan, chunk)
                # An engine that tokenised the prompt may tell its length only at the end.
                if reply.finish_reason and (self.tokens_in or reply.met_stop):
                    break
        if reply.finish_reason is None:
            reply.ended_by_model = chunk.finish_reason == "stop" and not chunk.tool_calls
            self._add(reply.finish(chunk.finish_reason or "stop"))
            for call in chunk.tool_calls:
                self._add_call(call)
        if self._parser:
            self._text += self._parser.flush()
        if plan.scores_afterwards:
            await self._score(plan)

    def _take_usage(self, plan: Plan, tokens_in: int, tokens_out: int) -> None:
        self.tokens_in = len(plan.prompt.ids) or tokens_in
        if tokens_out and not isinstance(self._reply, TokenReply):  # we only count its chunks
            self.tokens_out, self._engine_counts = tokens_out, True

    def _take(self, plan: Plan, chunk: Chunk) -> None:
        reply, now = self._reply, time.monotonic()
        before = reply.token_count
        if not isinstance(reply, TokenReply):
            self._add(reply.feed_text(chunk.text))
        else:
            for place, token_id in enumerate(chunk.ids):
                self._ids.append(token_id)
                if chunk.logprobs:
                    logprob = chunk.logprobs[place]
                    self._logprobs.append(TokenLogprob(token_id, logprob.value, logprob.top))
                if text := reply.feed(token_id):
                    self._add(text)
                if reply.finish_reason:
                    break
        if not self._engine_counts:
            self.tokens_out = reply.token_count
        if not before:
            self._first_token = now
            self._begin()
        if self._observer:
            seconds, self._last_token = now - self._last_token, now
            self._observer.count_tokens(reply.token_count - before, seconds, not before)
        # Text goes out together with its log-probs, so it waits if they come afterwards.
        if self._reminder or plan.scores_afterwards:
            return
        if self._text or self._logprobs or self._taken < len(self._events):
            if now >= self._quiet_until:
                self._announce()
            else:
                wait = self._quiet_until - now
                self._reminder = asyncio.get_running_loop().call_later(wait, self._announce)

    def _announce(self) -> None:
        self._reminder = None
        # The first text never waits, even if the first token had none.
        if self._text or self._logprobs or len(self._events) > 1:
            self._quiet_until = time.monotonic() + self._pipeline.settings.stream_interval
        self._wake_reader(self)

    def _begin(self) -> None:
        if not self._events:
            self._events.append(self._start)

    def _flush(self) -> None:
        if self._text or self._logprobs:
            self._begin()
            self._events.append(TextEvent(self._index, "".join(self._text), self._logprobs))
            self._text, self._logprobs = [], []

    def _add(self, text: str) -> None:
        self._unparsed.append(text)
        if self._parser is None:
            self._text += [text] if text else []
            return
        tools = self._submission.inputs.tools
        for item in self._parser.feed(text):
            if isinstance(item, ToolCall):
                self._add_call(item)
                if tools and not tools.parallel:
                    self._reply.finish_reason, self._reply.ended_by_model = "stop", True
                    self._parser = None
                    return
            elif item:
                self._text.append(item)

    def _add_call(self, call: ToolCall) -> None:
        self._begin()
        self._flush()
        self._events.append(ToolCallEvent(self._index, call))

    async def _score(self, plan: Plan) -> None:
        scored: list[TokenLogprob] = []
        request = plan.scoring_request(self._ids)
        async with aclosing(self._pipeline.supervisor.generate(request)) as chunks:
            async for chunk in chunks:
                pairs = zip(chunk.ids, chunk.logprobs, strict=True)
                scored += [TokenLogprob(i, logprob.value, logprob.top) for i, logprob in pairs]
        if plan.inputs.prompt_logprobs:
            first = TokenLogprob(plan.prompt.ids[0], None)  # nothing comes before it
            self._start.prompt_logprobs = [first, *scored[: -len(self._ids)]]
        self._logprobs += scored[-len(self._ids) :]

    def _finish(self, seed: int) -> Completion:
        self._begin()
        self._flush()
        reason, settings = self._reply.finish_reason, self._pipeline.settings
        assert reason
        texts = [event for event in self._events if isinstance(event, TextEvent)]
        calls = [event.call for event in self._events if isinstance(event, ToolCallEvent)]
        self.result = result = Completion(
            text="".join(event.text for event in texts),
            finish_reason="tool_calls" if calls and reason == "stop" else reason,
            input_token_count=self.tokens_in,
            output_token_count=self.tokens_out,
            seed=seed,
            time_to_first_token=self._first_token - self._started,
            total_time=time.monotonic() - self._started,
            tool_calls=calls,
            logprobs=[token for event in texts for token in event.logprobs],
            prompt_logprobs=list(self._start.prompt_logprobs),
        )
        self._events.append(EndEvent(self._index, result))
        if self._submission.inputs.log_performance_metrics or settings.log_performance_metrics:
            logger.info("Tokens processed: %d", result.output_token_count)
            logger.info("Serverside tokens per second: %.2f", result.tokens_per_second)
            logger.info("Serverside execution time: %.2f seconds", result.total_time)
            logger.info("Serverside time to first token: %.2f seconds", result.time_to_first_token)
        return result
