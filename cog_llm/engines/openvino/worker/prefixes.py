"""Which prompts must not be prefilled at the same time, because of a fault in the prefix cache.

A prompt that extends a cached, part-filled block is written into that block, with no copy made
first. Two that extend the same block, even alike, overwrite each other, and both get wrong text.
Such a block always holds the end of an earlier request's whole prompt, or of its reply. So two
prompts can clash only if the same earlier prompt starts them both, as when a chat branches.
See `restore_cached_blocks` in
https://github.com/openvinotoolkit/openvino.genai/tree/master/src/cpp/src/continuous_batching
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from ..capacity import BLOCK_TOKENS
from .recent import RecentHashes


@dataclass(frozen=True, slots=True)
class Lineage:
    own: int  # the prompt's hash
    bases: frozenset[int]  # the hashes of the earlier prompts that it extends

    def clashes_with(self, other: "Lineage") -> bool:
        return not self.bases.isdisjoint(other.bases)


class Prefixes:
    def __init__(self, kv_blocks: int) -> None:
        # After this many other prompts, the cache has certainly replaced a prompt's last block.
        self._seen = RecentHashes(kv_blocks * BLOCK_TOKENS)

    def lineage(self, prompt_ids: Sequence[int]) -> Lineage:
        *prefixes, own = accumulate(prompt_ids, lambda so_far, i: hash((so_far, i)), initial=0)
        return Lineage(own, frozenset(filter(self._seen.__contains__, prefixes)))

    def remember(self, lineage: Lineage, *, is_new_base: bool) -> None:
        self._seen.add([*lineage.bases, *([lineage.own] if is_new_base else [])])
