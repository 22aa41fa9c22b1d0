"""One reply on its way from the engine to its reader.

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

from ..engines.base import Chunk, EngineRequest
from ..engines.resume import remainder
from ..request.events import EndEvent, Event, ReasoningEvent, TextEvent
from ..request.results import Completion, TokenLogprob
from ..supervisor.supervisor import Supervisor
from ..system.log import has_own_log, logger
from ..system.records import changed
from ..text.output_processor import OutputProcessor, TokenOutputProcessor
from .free_calls import FreeCalls
from .pipeline import Submission
from .planning import Plan
from .reasoning_budget import ReasoningBudget
from .transcript import Transcript

_TEXTS = (TextEvent, ReasoningEvent)
# Takes an event in the place of a reader that is waiting, or returns False to leave it to them.
Bypass = Callable[[TextEvent | ReasoningEvent], bool]


class Observer(Protocol):
    def count_tokens(self, count: int, seconds: float, are_first: bool) -> None: ...

    def count_ending(self, reason: str, prompt_tokens: int) -> None: ...


class Generation:
    _reply: OutputProcessor
    _supervisor: Supervisor

    def __init__(
        self, submission: Submission, index: int, sample: int, observer: Observer | None
    ) -> None:
        self.result: Completion | None = None
        self.tokens_in = self.tokens_out = 0
        self._submission = submission
        self._pipeline = submission.pipeline
        self._index = index
        self._sample = sample
        self._observer = observer
        self._engine_counts = False  # as it must, if it tokenised the prompt
        self._engines_reasoning_count = 0
        self._ids: list[int] = []
        self._reasoning_budget: ReasoningBudget | None = None
        self._transcript = Transcript(index)
        self._has_called_freely = False
        self._taken = 0
        self._quiet_until = 0.0
        self._reminder: asyncio.TimerHandle | None = None
        self._started = self._first_token = self._last_token = time.monotonic()

    @property
    def reasoning_tokens(self) -> int:
        counted = len(self._reply.reasoning_tokens) if self.tokens_out else 0
        return self._engines_reasoning_count or min(counted, self.tokens_out)

    def take(self) -> list[Event]:
        """The events that the reader has not had."""
        transcript = self._transcript
        if transcript.events:
            transcript.catch_up(self._reply)
        events = transcript.events[self._taken :]
        self._taken = len(transcript.events)
        return events

    def hand_over(self, bypass: Bypass) -> bool:
        """Whether all that the reader has not had was one piece of text, and `bypass` took it."""
        if not self._taken or self._reply.finish_reason:
            return False  # other events go with the first and the last
        events = self.take()
        if len(events) == 1 and isinstance(events[0], _TEXTS) and bypass(events[0]):
            return True
        self._taken -= len(events)
        return False

    async def run(self, wake_reader: Callable[["Generation"], None]) -> None:
        self._wake_reader = wake_reader
        limiter = self._pipeline.limiter
        ending = "cancelled"
        try:
            await limiter.until_open()
            self.tokens_in = len((await self._submission.plan()).prompt.ids)
            async with limiter.slot():
                self._supervisor = self._pipeline.supervisor
                with self._supervisor.in_use():
                    plan = await self._submission.plan()  # the model may have changed meanwhile
                    if has_own_log.get():
                        self._log_weights(plan.inputs.lora)
                    seed = plan.seed(self._sample)
                    quiet = self._quiet_time if plan.ends_with_its_stream else float
                    await self._generate(
                        plan, changed(plan.request, seed=seed % 2**64, quiet_until=quiet)
                    )
            if plan.constraint and self._reply.ended_by_model and not self._has_called_freely:
                await asyncio.to_thread(plan.constraint.check, "".join(self._reply.answer.written))
            ending = self._finish(seed).finish_reason
        except Exception:
            ending = "error"
            raise
        finally:
            del self._wake_reader  # it may lead back here, and leave a cycle for the collector
            if self._reminder:
                self._reminder.cancel()
            if self._observer:
                self._observer.count_ending(ending, self.tokens_in)

    def _log_weights(self, lora: str) -> None:
        info = self._pipeline.info
        adapter = f" + adapter {info.lora_identities.get(lora, lora)}" if lora else ""
        logger.info("Weights: %s%s", info.identity, adapter)

    def _quiet_time(self) -> float:
        return self._quiet_until

    async def _generate(self, plan: Plan, request: EngineRequest) -> None:
        self._reply = plan.new_reply()
        self._reasoning_budget = plan.reasoning_budget
        self.tokens_in = len(plan.prompt.ids)
        self._transcript.shows_reasoning = plan.shows_reasoning
        is_first = True
        if not self._reasoning_budget:
            await self._try_free_calls(plan, request)
        while not self._reply.finish_reason:
            waits = self._reasoning_budget and self._reasoning_budget.holds_grammar
            leg = remainder(changed(request, grammar=None) if waits else request, self._ids)
            await self._read(plan, leg)
            if waits and not self._reply.finish_reason:
                await self._try_free_calls(plan, request)
            if not self._reply.finish_reason:
                self._steer(plan, is_first)
                is_first = False
        if plan.scores_afterwards:
            await self._score(plan)

    async def _try_free_calls(self, plan: Plan, request: EngineRequest) -> None:
        """End the reply with the calls that the model makes without a grammar, if they serve."""
        if plan.new_free_reply is None:
            return
        reply = plan.new_free_reply()
        so_far = self._reply
        assert isinstance(reply, TokenOutputProcessor)
        assert isinstance(so_far, TokenOutputProcessor)
        for token_id in self._ids:  # the thought, which the reader gets from the other reply
            reply.feed(token_id)
        reply.parts.clear()
        attempt = FreeCalls(reply)
        if self._reasoning_budget and so_far.is_thinking:
            closing = replace(self._reasoning_budget, holds_grammar=False).insertion(so_far, True)
            attempt.insert(closing, with_logprobs=request.logprobs is not None)
        if not reply.finish_reason:
            rest = remainder(changed(request, grammar=None), self._ids + attempt.ids)
            await attempt.read(self._supervisor.generate(rest))
        forced = plan.constraint if plan.inputs.tools and plan.inputs.tools.forced else None
        if not await asyncio.to_thread(attempt.serve, forced):
            return
        self._transcript.catch_up(so_far)
        self._reply = reply
        self._has_called_freely = True
        self._ids += attempt.ids
        self._transcript.logprobs += attempt.logprobs
        self._count_tokens(len(attempt.ids), time.monotonic())

    async def _read(self, plan: Plan, request: EngineRequest) -> None:
        """Until the reply ends, or needs steering."""
        reply = self._reply
        chunk = Chunk()
        async with aclosing(self._supervisor.generate(request)) as chunks:
            async for chunk in chunks:
                if chunk.usage:
                    self._take_usage(plan, *chunk.usage)
                if chunk.ids or chunk.text or chunk.reasoning or chunk.call_pieces:
                    if reply.finish_reason:
                        break
                    if not self._take(plan, chunk):
                        return
                # An engine that tokenised the prompt may tell its length only at the end.
                if reply.finish_reason and (self.tokens_in or reply.answer.met_stop):
                    break
        is_held_back = self._reasoning_budget and self._reasoning_budget.holds_grammar
        if not (reply.finish_reason or (is_held_back and chunk.finish_reason != "length")):
            reply.ended_by_model = chunk.finish_reason == "stop" and not chunk.tool_calls
            reply.finish(chunk.finish_reason or "stop")
            is_cut = chunk.finish_reason == "length"  # and so the last call is only text
            reply.parts += [*chunk.tool_calls[: -1 if is_cut else None]]
            reply.parts += [call.as_cut_text() for call in chunk.tool_calls[-1:] if is_cut]

    def _steer(self, plan: Plan, is_first: bool) -> None:
        reasoning_budget = self._reasoning_budget
        reply = self._reply
        assert reasoning_budget
        assert isinstance(reply, TokenOutputProcessor)
        if not (reply.splitter and reply.splitter.has_reasoned):
            # It went straight to an answer, which must be written again under the grammar.
            self._reply = reply = plan.new_reply()
            self._ids = []
            self._transcript.logprobs = []
            assert isinstance(reply, TokenOutputProcessor)
        for token_id in reasoning_budget.insertion(reply, is_first):
            if not reply.finish_reason:
                self._ids.append(token_id)
                if plan.request.logprobs is not None:
                    self._transcript.logprobs.append(TokenLogprob(token_id, 0.0))
                reply.feed(token_id)
        self.tokens_out = reply.token_count
        if reasoning_budget.holds_grammar:
            self._reasoning_budget = None
            reply.begin_answer()

    def _take_usage(self, plan: Plan, tokens_in: int, tokens_out: int, thought: int) -> None:
        self.tokens_in = len(plan.prompt.ids) or tokens_in
        if tokens_out and not isinstance(
            self._reply, TokenOutputProcessor
        ):  # we only count its chunks
            self.tokens_out = tokens_out
            self._engine_counts = True
            self._engines_reasoning_count = thought

    def _take(self, plan: Plan, chunk: Chunk) -> bool:
        """Returns False if the reply needs steering."""
        reply = self._reply
        transcript = self._transcript
        now = time.monotonic()
        before = reply.token_count
        goes_on = True
        if isinstance(reply, TokenOutputProcessor):
            goes_on = self._take_ids(reply, chunk)
        else:
            reply.feed_text(chunk.text, chunk.reasoning)
            reply.parts += chunk.call_pieces
        if reply.token_count == before:
            return goes_on
        is_first = self._count_tokens(reply.token_count - before, now)
        # Text goes out together with its log-probs, so it waits if they come afterwards.
        if not (self._reminder or plan.scores_afterwards) and (is_first or transcript.lags(reply)):
            if now >= self._quiet_until:
                self._announce()
            else:
                wait = self._quiet_until - now
                self._reminder = asyncio.get_running_loop().call_later(wait, self._announce)
        return goes_on

    def _count_tokens(self, count: int, now: float) -> bool:
        """Note that the reply has grown, and return whether these are its first tokens."""
        if not self._engine_counts:
            self.tokens_out = self._reply.token_count
        is_first = not self._transcript.events
        if is_first:
            self._first_token = now
            self._transcript.begin()
        if self._observer:
            seconds = now - self._last_token
            self._last_token = now
            self._observer.count_tokens(count, seconds, is_first)
        return is_first

    def _take_ids(self, reply: TokenOutputProcessor, chunk: Chunk) -> bool:
        reasoning_budget = self._reasoning_budget
        if not (reasoning_budget or chunk.logprobs) and reply.feed_if_plain(chunk.ids):
            self._ids += chunk.ids
            return True
        for place, token_id in enumerate(chunk.ids):
            if reasoning_budget and reasoning_budget.stops_before(reply, token_id):
                return False
            self._ids.append(token_id)
            if chunk.logprobs:
                logprob = chunk.logprobs[place]
                self._transcript.logprobs.append(TokenLogprob(token_id, logprob.value, logprob.top))
            reply.feed(token_id)
            if reply.finish_reason:
                break
            if reasoning_budget and reasoning_budget.stops_after(reply):
                return False
        return True

    def _announce(self) -> None:
        self._reminder = None
        # The first text never waits, even if the first token had none.
        if len(self._transcript.events) > 1 or self._transcript.lags(self._reply):
            self._quiet_until = time.monotonic() + self._pipeline.interval
        self._wake_reader(self)

    async def _score(self, plan: Plan) -> None:
        """Get the log-probs that did not come with the tokens."""
        shared = plan.scored_prompt
        ids = self._ids if plan.request.logprobs is None else []
        async with shared.lock:  # the first reply to end takes the prompt along
            with_prompt = plan.inputs.prompt_logprobs and not shared.tokens
            if with_prompt:
                scored = await self._scores(plan.scoring_request(ids, with_prompt=True))
                first = TokenLogprob(plan.prompt.ids[0], None)  # nothing comes before it
                shared.tokens = [first, *scored[: len(scored) - len(ids)]]
        if not with_prompt:
            scored = await self._scores(plan.scoring_request(ids, with_prompt=False))
        self._transcript.start.prompt_logprobs = shared.tokens
        self._transcript.logprobs += scored[len(scored) - len(ids) :]

    async def _scores(self, request: EngineRequest) -> list[TokenLogprob]:
        scored: list[TokenLogprob] = []
        if not request.max_tokens:
            return scored
        async with aclosing(self._supervisor.generate(request)) as chunks:
            async for chunk in chunks:
                pairs = zip(chunk.ids, chunk.logprobs, strict=True)
                scored += [TokenLogprob(i, logprob.value, logprob.top) for i, logprob in pairs]
        return scored

    def _finish(self, seed: int) -> Completion:
        transcript = self._transcript
        reason = self._reply.finish_reason
        assert reason
        transcript.begin()
        transcript.catch_up(self._reply)
        summary = transcript.summary()
        self.result = result = Completion(
            finish_reason="tool_calls" if summary["tool_calls"] and reason == "stop" else reason,
            input_token_count=self.tokens_in,
            output_token_count=self.tokens_out,
            reasoning_token_count=self.reasoning_tokens,
            stop_sequence=self._reply.answer.stop,
            seed=seed,
            time_to_first_token=self._first_token - self._started,
            total_time=time.monotonic() - self._started,
            **summary,
        )
        transcript.events.append(EndEvent(self._index, result))
        settings = self._pipeline.settings
        if self._submission.inputs.log_performance_metrics or settings.log_performance_metrics:
            logger.info("Tokens processed: %d", result.output_token_count)
            logger.info("Serverside tokens per second: %.2f", result.tokens_per_second)
            logger.info("Serverside execution time: %.2f seconds", result.total_time)
            logger.info("Serverside time to first token: %.2f seconds", result.time_to_first_token)
        return result
