"""Turning token ids into text one at a time, in constant time per token.

A token stands for the same bytes wherever it comes, except at the very start of a text, where
SentencePiece drops its leading space. So decoding is a table look-up and a UTF-8 decoder: no
window of earlier tokens is decoded again, and bad bytes cannot spoil their neighbours.
"""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import UnsupportedModel

_CONTEXT_FREE = {"ByteLevel", "ByteFallback", "Metaspace", "Replace", "Fuse", "Strip", "Sequence"}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Return GPT-2's spelling of bytes: visible ones as themselves, the rest from U+0100 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    hidden = sorted(set(range(256)) - set(visible))
    alphabet = {chr(byte): byte for byte in visible}
    return alphabet | {chr(0x100 + index): byte for index, byte in enumerate(hidden)}


def _decoder_kinds(decoder: dict[str, Any]) -> Iterator[str]:
    yield decoder["type"]
    for step in decoder.get("decoders", ()):
        yield from _decoder_kinds(step)


class TokenBytes(dict[int, bytes]):
    """The bytes of each token id, learnt from the tokenizer on first use.

    Special tokens, and ids that the tokenizer lacks, have none.
    """

    def __init__(self, backend: Any) -> None:
        decoder = backend.decoder
        kinds = set(_decoder_kinds(json.loads(decoder.__getstate__()))) if decoder else {"none"}
        unknown = kinds - _CONTEXT_FREE
        if unknown:
            raise UnsupportedModel(
                f"The tokenizer's decoder ({', '.join(sorted(unknown))}) cannot be streamed "
                "exactly. Use a byte-level or SentencePiece tokenizer."
            )
        added = backend.get_added_tokens_decoder()
        super().__init__({token_id: b"" for token_id, token in added.items() if token.special})
        self._backend = backend
        self._decode = decoder.decode
        self._alphabet = _byte_level_alphabet() if "ByteLevel" in kinds else None
        self._byte_fallback = "ByteFallback" in kinds

    def __missing__(self, token_id: int) -> bytes:
        token = self._backend.id_to_token(token_id)
        if token is None:
            return b""
        # After another token, it keeps its leading space.
        self[token_id] = self._raw_bytes(token) or self._decode(["a", token])[1:].encode()
        return self[token_id]

    def at_start(self, token_id: int) -> bytes:
        """Return the bytes of a token that opens the text."""
        piece = self[token_id]
        if b" " in piece and self._alphabet is None:
            return str(self._decode([self._backend.id_to_token(token_id)])).encode()
        return piece

    def _raw_bytes(self, token: str) -> bytes | None:
        """Return the bytes of a token that is spelt as bytes, and so may be no whole character."""
        if self._alphabet is not None and all(char in self._alphabet for char in token):
            return bytes(self._alphabet[char] for char in token)
        match = _BYTE_TOKEN.fullmatch(token)
        if match and self._byte_fallback:
            return bytes.fromhex(match[1])
        return None


class Detokenizer:
    """Decodes one reply, with its prompt as context."""

    def __init__(
        self, token_bytes: TokenBytes, prompt_ids: Sequence[int] = (), *, keep_space: bool = False
    ) -> None:
        self._token_bytes = token_bytes
        tail = b""
        for token_id in reversed(prompt_ids):
            tail = token_bytes[token_id] + tail
            if len(tail) >= 3:
                break
        self._started = bool(tail) or keep_space
        # A character that the prompt leaves unfinished belongs to the reply.
        _, used = codecs.utf_8_decode(tail, "replace", False)
        self._pending = tail[used:]

    def feed(self, token_id: int) -> str:
        """Return the whole characters that this token completes."""
        piece = self._token_bytes[token_id]
        if piece and not self._started:
            self._started = True
            piece = self._token_bytes.at_start(token_id)
        data = self._pending + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text

    @property
    def is_inside_character(self) -> bool:
        return bool(self._pending)

    def peek(self, token_id: int) -> str:
        """Return the token's text without feeding it. A part of a character is U+FFFD."""
        return self._token_bytes[token_id].decode(errors="replace")

    def flush(self) -> str:
        """Return an unfinished character, as U+FFFD."""
        pending = self._pending
        self._pending = b""
        return pending.decode(errors="replace")
