"""How much KV cache each job reserves, and which are preempted when it runs out.

Reserving each request's `max_tokens` would let a few that allow long replies keep out all others.
So a job reserves only a little ahead, and if the running jobs outgrow the cache, the youngest goes
back to the queue. A greedy one later continues from its ids, which the prefix cache makes cheap.
A sampled one starts over with its seed, and sends nothing until it has caught up.

So does one with a grammar or penalties. But rounding may, rarely, send it another way, and it
cannot continue from its ids. So it reserves a long reply at the start, and is the last to go.
"""

from collections.abc import Iterable, Iterator, Sequence

from ...resume import lost_state
from ..capacity import BLOCK_TOKENS, blocks_for
from .job import Job

# The room to grow that every job must have before another is admitted.
_HEADROOM = 4 * BLOCK_TOKENS
# A cancelled job frees its blocks only after one more step, so look two steps ahead.
_NEXT_STEPS = 2
_LONG_REPLY = 1024
_LONG_REPLIES = 8


class KVBudget:
    """Counts the blocks that jobs need, against those that the cache has."""

    def __init__(self, kv_blocks: int, speculative_tokens: int) -> None:
        self._kv_blocks = kv_blocks
        self._speculative_tokens = speculative_tokens
        self._next_steps = _NEXT_STEPS * (1 + speculative_tokens)
        self._long_reply = min(_LONG_REPLY, kv_blocks * BLOCK_TOKENS // _LONG_REPLIES)

    def blocks_needed(self, jobs: Iterable[Job], ahead: int = _HEADROOM) -> int:
        """Count the blocks that let each job grow by `ahead` tokens."""
        blocks = 0
        for job in jobs:
            length = min(max(job.reach + ahead, self._reserved_length(job)), job.final_length)
            blocks += blocks_for(length + self._speculative_tokens)
        return blocks

    def is_exceeded(self, running: Iterable[Job]) -> bool:
        return self.blocks_needed(running, self._next_steps) > self._kv_blocks

    def to_preempt(self, running: Sequence[Job]) -> Iterator[Job]:
        """Yield the jobs to preempt, youngest first, until the rest fit."""
        if not self.is_exceeded(running):
            return
        youngest_first = running[::-1]
        for job in sorted(youngest_first, key=lambda job: bool(self._reserved_length(job))):
            if job.reach + self._next_steps > self._reserved_length(job) and self.is_exceeded(
                running
            ):
                yield job

    def _reserved_length(self, job: Job) -> int:
        """Return the length that a job reserves at its start, which is 0 for most."""
        return len(job.request.prompt_ids) + self._long_reply if lost_state(job.request) else 0
