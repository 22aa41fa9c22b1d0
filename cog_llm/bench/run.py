"""One run: prove that the server replies and can be counted, then load it level by level."""

from collections.abc import AsyncGenerator, Sequence

from ..errors import NothingToLoad, TokensNotCounted
from .load import Level
from .report import Object, summarise
from .targets import Target
from .workload import Workload

_WARM_UP_TOKENS = 16


async def measure(
    target: Target, workload: Workload, levels: Sequence[Level], requests: int | None = None
) -> AsyncGenerator[Object, None]:
    """Yield the figures of each level, after one request to warm up."""
    prompts = workload.prompts()
    tokens = workload.output_tokens
    # This also puts a shared prefix in the cache.
    first = await target.time(next(prompts), min(tokens, _WARM_UP_TOKENS))
    if first.error:
        raise NothingToLoad(f"The first request failed, so no load was sent. {first.error}")
    if first.tokens_out is None:
        raise TokensNotCounted(
            "The server does not say how many tokens it sent, and chunks are not tokens. Name "
            "the model's tokenizer with --tokenizer."
        )
    for level in levels:
        samples = await level.run(
            lambda: target.time(next(prompts), tokens),
            requests or level.default_requests,
            workload.seed,
        )
        yield summarise(level, samples)
