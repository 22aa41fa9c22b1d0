"""What the pipeline's prefix cache holds, which it does not tell, and a fault that it has.

A prompt that extends a cached, part-filled block is written into that block, with no copy made
first. Two that extend the same block, even alike, overwrite each other, and both get wrong text.
Such a block always holds the end of an earlier request's whole prompt, or of its reply. So two
prompts can clash only if the same earlier prompt starts them both, as when a chat branches.
See `restore_cached_blocks` in
https://github.com/openvinotoolkit/openvino.genai/tree/master/src/cpp/src/continuous_batching
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile

from cachetools import LRUCache

from ..capacity import BLOCK_TOKENS, SPARE_BLOCKS


class CachedBlocks:
    """An estimate of the blocks in the cache.

    It only decides how a prompt is cut into stages, so a wrong guess costs time and never text.
    """

    def __init__(self, kv_blocks: int) -> None:
        self._blocks: LRUCache[int, None] = LRUCache(kv_blocks - SPARE_BLOCKS)

    def tokens(self, ids: Sequence[int]) -> int:
        """Count the ids at the start that need no prefill. The last always does."""
        hashes = _block_hashes(ids[: (len(ids) - 1) // BLOCK_TOKENS * BLOCK_TOKENS])
        return BLOCK_TOKENS * sum(1 for _ in takewhile(self._blocks.__contains__, hashes))

    def remember(self, ids: Sequence[int]) -> None:
        for key in _block_hashes(ids):
            self._blocks[key] = None


def _block_hashes(ids: Sequence[int]) -> Iterator[int]:
    key = 0
    for start in range(0, len(ids), BLOCK_TOKENS):
        key = hash((key, *ids[start : start + BLOCK_TOKENS]))
        yield key


@dataclass(frozen=True, slots=True)
class Lineage:
    """A prompt, and the earlier prompts that it extends, as hashes."""

    own: int
    bases: frozenset[int]

    def clashes_with(self, other: "Lineage") -> bool:
        """Say whether the two must not be prefilled at the same time."""
        return not self.bases.isdisjoint(other.bases)


class Prefixes:
    """The earlier prompts whose part-filled last block may still be in the cache."""

    def __init__(self, kv_blocks: int) -> None:
        # After this many other prompts, the cache has certainly replaced a prompt's last block.
        self._seen: LRUCache[int, None] = LRUCache(kv_blocks * BLOCK_TOKENS)

    def lineage(self, prompt_ids: Sequence[int]) -> Lineage:
        *prefixes, own = accumulate(prompt_ids, lambda so_far, i: hash((so_far, i)), initial=0)
        return Lineage(own, frozenset(filter(self._seen.__contains__, prefixes)))

    def remember(self, lineage: Lineage, *, is_new_base: bool) -> None:
        for base in lineage.bases:
            self._seen[base] = None
        if is_new_base:
            self._seen[lineage.own] = None
