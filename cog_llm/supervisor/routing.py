"""Guessing which replica has a prompt's start in its cache, from what each was sent."""

from collections.abc import Sequence

from cachetools import LRUCache

from ..engines.base import EngineRequest

_BLOCK_TOKENS = 64
_MAX_BLOCKS = 1 << 14  # a million tokens, which is more than most KV caches hold


def prefix_keys(request: EngineRequest) -> list[int]:
    """Return a hash for each whole block, which stands for the prompt up to its end."""
    ids = request.prompt_ids
    keys = [hash(request.lora)]
    for end in range(_BLOCK_TOKENS, len(ids) + 1, _BLOCK_TOKENS):
        keys.append(hash((keys[-1], *ids[end - _BLOCK_TOKENS : end])))
    return keys[1:]


class SentPrefixes:
    """The blocks of the prompts that one replica was sent lately."""

    def __init__(self) -> None:
        self._keys: LRUCache[int, None] = LRUCache(_MAX_BLOCKS)

    def shared(self, keys: Sequence[int]) -> int:
        """Count the blocks at a prompt's start that the replica has seen."""
        return next((n for n, key in enumerate(keys) if key not in self._keys), len(keys))

    def add(self, keys: Sequence[int]) -> None:
        for key in reversed(keys):  # so that a prompt is forgotten from its end
            self._keys[key] = None
