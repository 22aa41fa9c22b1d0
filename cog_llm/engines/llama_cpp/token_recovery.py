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

_REPLACEMENT = "\ufffd"
# What may be behind one: itself, the start of a character that was never finished, or a stray byte.
_BEHIND = (_REPLACEMENT.encode(), b"\xf0", b"\xf0\x9f", b"\xf0\x9f\x98", b"\x80")
_MAX_CANDIDATES = 625
_LONGEST_TOKEN = 64


class TokenRecovery:
    """Finds the ids that spell a text, given how many there are."""

    def __init__(self, tokenizer_folder: Path) -> None:
        self._folder = tokenizer_folder

    @cached_property
    def _pieces(self) -> list[bytes]:
        tokenizer = Tokenizer.load(self._folder)
        highest = max(tokenizer.backend.get_vocab().values())
        return [tokenizer.token_bytes[token_id] for token_id in range(highest + 1)]

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        """Each token's id by its bytes. A letter's own token wins over its byte's."""
        return {piece: n for n, piece in enumerate(self._pieces) if piece}

    def fill(self, text: str | bytes, missing: int, last: int) -> list[int]:
        """Return all the ids of a text that ends with the token `last`. This blocks.

        Where several fit, those that are earliest in the vocabulary are taken. Bytes that are no
        UTF-8 cannot be told from their text, and get others that read the same.
        """
        ending = self._pieces[last] if last < len(self._pieces) else b""
        data = text if isinstance(text, bytes) else text.encode()
        if data.endswith(ending):
            start = data[: len(data) - len(ending)]
            ids = self._tokenizations(start, _is_held_back).get(missing)
            if ids:
                return [*ids, last]
        found: dict[int, list[int]] = {}
        for candidate in _candidate_bytes(data.decode(errors="replace")):
            found = self._tokenizations(candidate, bool) | found
            if missing + 1 in found:
                break
        return found[min(found, key=lambda count: abs(count - missing - 1))] if found else [last]

    def unfinished(self, count: int) -> list[int]:
        """Return ids that read as one U+FFFD, for those that a reply was cut off in."""
        return self._tokenizations(_BEHIND[count], bool).get(count, []) if 0 < count < 4 else []

    def _tokenizations(self, data: bytes, may_end: Callable[[bytes], bool]) -> dict[int, list[int]]:
        """Return, for each count of tokens, some that spell the bytes."""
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
    """Say whether bytes end inside a character, as the server judges that."""
    return any(byte >= first for byte, first in zip(data[::-1], (0xC0, 0xE0, 0xF0), strict=False))


def _candidate_bytes(text: str) -> Iterator[bytes]:
    """Yield byte strings that decode to a text in which U+FFFD stands for stray bytes."""
    *parts, last = (part.encode() for part in text.split(_REPLACEMENT))
    for behind in itertools.islice(itertools.product(_BEHIND, repeat=len(parts)), _MAX_CANDIDATES):
        data = b"".join(map(operator.add, parts, behind)) + last
        if codecs.utf_8_decode(data, "replace", False) == (text, len(data)):
            yield data
