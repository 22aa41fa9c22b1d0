"""Gets the log-probs that an engine cannot stream, in a second pass over the finished reply."""

from collections.abc import Sequence
from contextlib import aclosing

from ..engines.base import EngineRequest
from ..request.results import TokenLogprob
from ..supervisor.supervisor import Supervisor
from .planning import Plan


async def score(plan: Plan, ids: Sequence[int], supervisor: Supervisor) -> list[TokenLogprob]:
    """Return the log-probs of a reply's `ids`, and fill in `plan.scored_prompt` if it is wanted."""
    prompt = plan.scored_prompt
    async with prompt.lock:  # the first reply to end takes the prompt along
        if plan.inputs.prompt_logprobs and not prompt.tokens:
            scored = await _run(plan.scoring_request(ids, with_prompt=True), supervisor)
            split = len(scored) - len(ids)
            first = TokenLogprob(plan.prompt.ids[0], None)  # nothing comes before it
            prompt.tokens = [first, *scored[:split]]
            return scored[split:]
    return await _run(plan.scoring_request(ids, with_prompt=False), supervisor)


async def _run(request: EngineRequest, supervisor: Supervisor) -> list[TokenLogprob]:
    scored: list[TokenLogprob] = []
    if not request.max_tokens:
        return scored
    async with aclosing(supervisor.generate(request)) as chunks:
        async for chunk in chunks:
            for token_id, logprob in zip(chunk.ids, chunk.logprobs, strict=True):
                scored.append(TokenLogprob(token_id, logprob.value, logprob.top))
    return scored
