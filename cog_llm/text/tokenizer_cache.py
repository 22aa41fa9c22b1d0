"""Tokenising a prompt turn by turn, so that a turn that was seen before costs only its digest.

A chat sends all its earlier turns again, and most share a system prompt. A tokenizer first splits
its text at added tokens, and no later step looks across those splits. So a text that is cut in
front of such a token gives exactly the ids of the whole.
"""

import hashlib
import re
import threading
from array import array
from collections.abc import Sequence
from typing import Any

from cachetools import LRUCache, cached

from .windows import encode_with

_MIN_CHARS = 64  # a shorter piece is not worth a call of its own
_MAX_TOKENS = 4 << 20  # at four bytes each
_ENTRY_TOKENS = 100  # the room that an entry takes besides its ids


def safe_cuts(backend: Any) -> list[str]:
    """Return the special tokens at which the tokenizer splits, whatever comes before them."""
    if backend.encode_special_tokens:
        return []
    added = backend.get_added_tokens_decoder().values()
    candidates = {
        token.content
        for token in added
        if token.special and not token.normalized and token.content.startswith(("<", "["))
    }
    # A rival looks at the text before it, or is the end of a token that began earlier.
    rivals = {token.content for token in added if token.lstrip or token.single_word}
    for token in added:
        text = token.content
        rivals.update(text[n:] for n in range(1, len(text)) if text[n] in "<[")
    starts_of_rivals = {prefix for rival in rivals for prefix in _prefixes(rival)}
    return [text for text in candidates - starts_of_rivals if rivals.isdisjoint(_prefixes(text))]


def _prefixes(text: str) -> list[str]:
    return [text[: end + 1] for end in range(len(text))]


class CachingEncoder:
    """Tokenises a text in pieces that begin at `cuts`, and keeps their ids. It is thread-safe."""

    def __init__(self, backend: Any, cuts: re.Pattern[str]) -> None:
        cache: LRUCache[bytes, Sequence[int]] = LRUCache(_MAX_TOKENS, getsizeof=_entry_size)

        @cached(cache, key=_digest, lock=threading.Lock())
        def encode_piece(piece: str) -> Sequence[int]:
            return array("I", encode_with(backend, piece))

        self._backend = backend
        self._cuts = cuts
        self._encode_piece = encode_piece

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        start = 0
        while cut := self._cuts.search(text, start + _MIN_CHARS):
            ids += self._encode_piece(text[start : cut.start()])
            start = cut.start()
        if start == 0:
            return encode_with(self._backend, text)
        ids += self._encode_piece(text[start:])
        return ids


def _digest(piece: str) -> bytes:
    return hashlib.blake2b(piece.encode(), digest_size=16).digest()


def _entry_size(ids: Sequence[int]) -> int:
    return len(ids) + _ENTRY_TOKENS
