"""Tokenising a prompt turn by turn, so that a turn that was seen before costs only its digest.

A chat sends all its earlier turns again, and most share a system prompt. A tokenizer first splits
its text at added tokens, and no later step looks across those splits. So a text that is cut in
front of such a token gives exactly the ids of the whole.
"""

import hashlib
import re
from array import array
from collections.abc import Sequence
from typing import Any

from .windows import encode_with

_MIN_CHARS = 64  # a shorter piece is not worth a call of its own
_KEPT_TOKENS = 2 << 20  # in each of two generations, at four bytes
_ENTRY_TOKENS = 50  # the room that an entry takes besides its ids


def safe_cuts(backend: Any) -> list[str]:
    """The special tokens at which the tokenizer splits, whatever comes before them."""
    if backend.encode_special_tokens:
        return []
    added = backend.get_added_tokens_decoder().values()
    plain = {t.content for t in added if t.special and not t.normalized and t.content[:1] in "<["}
    # These reach back, or may begin earlier and run on into one.
    rivals = {t.content for t in added if t.lstrip or t.single_word}
    for text in (token.content for token in added):
        rivals.update(text[n:] for n in range(1, len(text)) if text[n] in "<[")
    starts = {rival[:n] for rival in rivals for n in range(1, len(rival) + 1)}
    return [
        text
        for text in plain - starts
        if text and rivals.isdisjoint(text[:n] for n in range(1, len(text)))
    ]


class PieceEncoder:
    """Threads share it without a lock: a race only tokenises a piece twice."""

    def __init__(self, backend: Any, cuts: re.Pattern[str]) -> None:
        self._backend = backend
        self._find_cut = cuts.search
        self._young: dict[bytes, array[int]] = {}
        self._old: dict[bytes, array[int]] = {}
        self._size = 0

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        start = 0
        while cut := self._find_cut(text, start + _MIN_CHARS):
            ids += self._ids(text[start : cut.start()])
            start = cut.start()
        if not start:
            return encode_with(self._backend, text)
        ids += self._ids(text[start:])
        return ids

    def _ids(self, piece: str) -> Sequence[int]:
        key = hashlib.blake2b(piece.encode(), digest_size=16).digest()
        kept = self._young.get(key)
        if kept:
            return kept
        ids = self._old.get(key) or encode_with(self._backend, piece)
        size = len(ids) + _ENTRY_TOKENS
        if size <= _KEPT_TOKENS:
            if self._size + size > _KEPT_TOKENS:
                self._old = self._young
                self._young = {}
                self._size = 0
            self._young[key] = array("I", ids)
            self._size += size
        return ids
