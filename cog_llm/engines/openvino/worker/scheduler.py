"""The worker's one thread: admit what fits, take a step, send the tokens.

The pipeline crashes when its KV cache is overcommitted, so every block is accounted for here.
Reserving each request's `max_tokens` would let a few that allow long replies keep out all others.
So a job reserves only a little ahead, and if the running jobs outgrow the cache, the youngest goes
back to the queue and later continues from its ids, which the prefix cache makes cheap. A job that
could not continue faithfully reserves everything at the start.

Sending from more threads than this one stalls Triton's streams.
"""

import contextlib
import queue
import time
from collections import deque

from ....errors import CogLLMError, InvalidArgument, KVCacheTooSmall
from ... import resume
from ..capacity import BLOCK_TOKENS, SPARE_BLOCKS, blocks_for
from .job import Job
from .options import Options
from .pipeline import Pipeline
from .schema_check import SchemaChecker

# Triton notices that a client has left only when it has something to send it.
_HEARTBEAT_SECONDS = 0.25
# The room to grow that every job must have before another is admitted.
_HEADROOM = 4 * BLOCK_TOKENS
# A cancelled job frees its blocks only after one more step, so look two tokens ahead.
_NEXT_STEPS = 2


class Scheduler:
    def __init__(self, options: Options, pipeline: Pipeline, schemas: SchemaChecker) -> None:
        self._options = options
        self._pipeline = pipeline
        self._schemas = schemas
        self._arrivals: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        self._releasing = False  # blocks of a cancelled job are still held
        self._last_heartbeat = 0.0

    def submit(self, job: Job) -> None:
        """Safe to call from any thread."""
        self._arrivals.put(job)

    def close(self) -> None:
        self._arrivals.put(None)

    def run(self) -> None:
        while self._take_arrivals():
            if time.monotonic() - self._last_heartbeat > _HEARTBEAT_SECONDS:
                self._check_clients()
            self._make_room()
            if not self._releasing:
                self._admit()
            if self._pipeline.has_work():
                self._pipeline.step()
                self._deliver()
            self._releasing = False

    def _take_arrivals(self) -> bool:
        busy = self._pipeline.has_work()
        # Jobs that wait while nothing runs are waiting for their schemas, or for the next turn.
        patience = 0 if busy else 0.005 if self._waiting else None
        with contextlib.suppress(queue.Empty):
            while job := self._arrivals.get(patience != 0, patience):
                patience = 0
                if blocks_for(job.final_length) <= self._options.kv_blocks:
                    self._waiting.append(job)
                else:
                    job.client.fail(self._too_large(job))
            return False
        return True

    def _check_clients(self) -> None:
        for job in (*self._running, *self._waiting):
            if job.client.has_left():
                self._withdraw(job)
                job.client.send((), (), last=True)
            elif job.silent:
                job.client.send((), (), last=False)
            job.silent = True
        self._last_heartbeat = time.monotonic()

    def _withdraw(self, job: Job) -> None:
        if job.handle is None:
            self._waiting.remove(job)
            return
        job.handle.cancel()
        job.handle = None
        self._running.remove(job)
        self._releasing = True

    def _make_room(self) -> None:
        while self._blocks(self._running, _NEXT_STEPS) > self._options.kv_blocks:
            youngest = next(job for job in reversed(self._running) if _can_pause(job))
            self._withdraw(youngest)
            self._waiting.appendleft(youngest)

    def _admit(self) -> None:
        if not self._waiting:
            return
        free = self._options.kv_blocks - self._blocks(self._running, _HEADROOM)
        for job in list(self._waiting):
            try:
                if not self._schemas.is_usable(job.request.json_schema):
                    continue  # still being checked, which holds up nobody else
                needed = self._blocks([job], _HEADROOM)
                if needed > free or len(self._running) >= self._options.max_sequences:
                    return
                self._start(job)
                free -= needed
            except CogLLMError as error:
                job.client.fail(error)
            self._waiting.remove(job)

    def _start(self, job: Job) -> None:
        try:
            job.handle = self._pipeline.add(resume.remainder(job.request, job.ids))
        except (RuntimeError, TypeError) as error:
            reason = str(error).strip().rpartition("\n")[2]
            raise InvalidArgument(f"The engine refused the request: {reason}") from None
        self._running.append(job)

    def _deliver(self) -> None:
        for job in list(self._running):
            output = self._pipeline.read(job.handle, job.request.logprobs is not None)
            if output.dropped:
                job.client.fail(self._too_large(job))
            elif output.ids or output.finished:
                job.ids += output.ids
                job.silent = False
                job.client.send(output.ids, output.logprobs, last=output.finished)
            if output.finished:
                self._running.remove(job)

    @staticmethod
    def _blocks(jobs: list[Job], ahead: int) -> int:
        return sum(
            blocks_for(min(job.length + ahead, job.final_length))
            if _can_pause(job)
            else blocks_for(job.final_length)
            for job in jobs
        )

    def _too_large(self, job: Job) -> KVCacheTooSmall:
        return KVCacheTooSmall(
            f"The request needs {job.final_length} tokens of KV cache, and the engine has "
            f"{(self._options.kv_blocks - SPARE_BLOCKS) * BLOCK_TOKENS}. Lower max_tokens, or "
            "raise kv_cache_tokens in engine_args."
        )


def _can_pause(job: Job) -> bool:
    return resume.lost_state(job.request) is None
