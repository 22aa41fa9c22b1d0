"""An estimate of what the pipeline's prefix cache holds, which it does not tell.

It only decides how a prompt is cut into stages, so a wrong guess costs time and never text.
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from ..capacity import BLOCK_TOKENS, SPARE_BLOCKS
from .recent import RecentHashes


class CachedBlocks:
    def __init__(self, kv_blocks: int) -> None:
        self._blocks = RecentHashes(kv_blocks - SPARE_BLOCKS)

    def tokens(self, ids: Sequence[int]) -> int:
        """How many at the start need no prefill. The last always does."""
        whole = _hashes(ids[: (len(ids) - 1) // BLOCK_TOKENS * BLOCK_TOKENS])
        return BLOCK_TOKENS * sum(1 for _ in takewhile(self._blocks.__contains__, whole))

    def remember(self, ids: Sequence[int]) -> None:
        self._blocks.add(_hashes(ids))


def _hashes(ids: Sequence[int]) -> Iterator[int]:
    key = 0
    for start in range(0, len(ids), BLOCK_TOKENS):
        yield (key := hash((key, *ids[start : start + BLOCK_TOKENS])))
