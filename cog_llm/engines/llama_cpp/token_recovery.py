"""The ids that llama-server leaves out of its stream: those of tokens that end inside a character.

It sends their text with the token that completes it, and a count that includes them. So they are
the tokens, that many, which spell the text. See `process_token` in
https://github.com/ggml-org/llama.cpp/blob/master/tools/server/server-context.cpp
"""

import codecs
import itertools
import operator
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

from ...text.tokenizer import Tokenizer

_LOST = "\ufffd"
# What may be behind one: itself, the start of a character that was never finished, or a stray byte.
_BEHIND = (_LOST.encode(), b"\xf0", b"\xf0\x9f", b"\xf0\x9f\x98", b"\x80")
_GUESSES = 625
_LONGEST_TOKEN = 64


class TokenRecovery:
    def __init__(self, tokenizer_folder: Path) -> None:
        self._folder = tokenizer_folder

    @cached_property
    def _pieces(self) -> list[bytes]:
        tokenizer = Tokenizer.load(self._folder)
        highest = max(tokenizer.backend.get_vocab().values())
        return [tokenizer.token_bytes[token_id] for token_id in range(highest + 1)]

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        """Of a letter's own token and the byte that spells it, the letter's comes later."""
        return {piece: n for n, piece in enumerate(self._pieces) if piece}

    def fill(self, text: str | bytes, missing: int, last: int) -> list[int]:
        """All the ids of a text that ends with the token `last`. This blocks.

        Where several fit, those that are earliest in the vocabulary are taken. Bytes that are no
        UTF-8 cannot be told from their text, and get others that read the same.
        """
        ending = self._pieces[last] if last < len(self._pieces) else b""
        data = text if isinstance(text, bytes) else text.encode()
        start = data[: len(data) - len(ending)]
        if data.endswith(ending) and (ids := self._ways(start, _is_held_back).get(missing)):
            return [*ids, last]
        found: dict[int, list[int]] = {}
        for guess in _guesses(data.decode(errors="replace")):
            if missing + 1 in (found := self._ways(guess, bool) | found):
                break
        return found[min(found, key=lambda count: abs(count - missing - 1))] if found else [last]

    def unfinished(self, count: int) -> list[int]:
        """Stands for the tokens that a reply was cut off in, and reads as one U+FFFD."""
        return self._ways(_BEHIND[count], bool).get(count, []) if 0 < count < 4 else []

    def _ways(self, data: bytes, may_end: Callable[[bytes], bool]) -> dict[int, list[int]]:
        """For each count of tokens, some that spell the bytes."""
        reached: dict[int, dict[int, list[int]]] = {0: {0: []}}
        for end in range(1, len(data) + 1):
            if may_end(data[:end]):
                ways = sorted(self._reaching(data, end, reached), key=sum, reverse=True)
                reached[end] = {len(ids): ids for ids in ways}
        return reached.get(len(data), {})

    def _reaching(
        self, data: bytes, end: int, reached: dict[int, dict[int, list[int]]]
    ) -> Iterator[list[int]]:
        for start in reached.keys() & range(end - _LONGEST_TOKEN, end):
            token_id = self._ids.get(data[start:end])
            if token_id is not None:
                yield from ([*ids, token_id] for ids in reached[start].values())


def _is_held_back(data: bytes) -> bool:
    """As the server judges it: by whether a first byte has room for its character."""
    return any(byte >= first for byte, first in zip(data[::-1], (0xC0, 0xE0, 0xF0), strict=False))


def _guesses(text: str) -> Iterator[bytes]:
    *parts, last = (part.encode() for part in text.split(_LOST))
    for behind in itertools.islice(itertools.product(_BEHIND, repeat=len(parts)), _GUESSES):
        data = b"".join(map(operator.add, parts, behind)) + last
        if codecs.utf_8_decode(data, "replace", False) == (text, len(data)):
            yield data
