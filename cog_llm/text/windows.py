"""Tokenising a long text a window at a time.

The tokenizer takes some 300 bytes of memory for each token of what it is given. A token depends
only on the text near it, so two windows can be joined where they agree in their overlap.
"""

from typing import Any

WINDOW = 1 << 15  # characters
# The overlap has three of these: context for the second window, the stretch that is compared, and
# context for the first.
MARGIN = 1 << 9
_STARTS_TO_TRY = 8

Token = tuple[int, int, int]  # its start and end in the whole text, and its id


def encode_with(backend: Any, text: str) -> list[int]:
    """Tokenise a text of any length in bounded memory, adding no special tokens."""
    if len(text) > WINDOW:
        return _encode_in_windows(backend, text)
    # Unlike `encode`, the batch call lets other threads run.
    ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids


def _encode_in_windows(backend: Any, text: str) -> list[int]:
    ids = []
    shared: dict[int, int] = {}  # one object for each id, rather than for each token
    start = 0
    end = WINDOW
    joined_at = 0
    tokens = _tokens(backend, text, start, end)
    while True:
        cut = len(text) + 1
        following = None
        if end < len(text):
            cut = end - 2 * MARGIN
            following = _next_window(backend, text, tokens, end)
            if following is None:  # as in a word that is longer than the overlap
                end += end - start
                tokens = _tokens(backend, text, start, end)
                continue
        for position, _, token_id in tokens:
            if joined_at <= position < cut:
                ids.append(shared.setdefault(token_id, token_id))
        if following is None:
            return ids
        start, tokens = following
        end = start + WINDOW
        joined_at = cut


def _tokens(backend: Any, text: str, start: int, end: int) -> list[Token]:
    encoding = backend.encode_batch([text[start:end]], add_special_tokens=False)[0]
    pairs = zip(encoding.offsets, encoding.ids, strict=True)
    return [(start + first, start + last, token_id) for (first, last), token_id in pairs]


def _next_window(
    backend: Any, text: str, tokens: list[Token], end: int
) -> tuple[int, list[Token]] | None:
    """Return the start and the tokens of a window that agrees with the one that ends at `end`."""

    def stretch(window: list[Token]) -> list[Token]:
        return [token for token in window if end - 2 * MARGIN <= token[0] < end - MARGIN]

    expected = stretch(tokens)
    first = next((at for at, _, _ in reversed(tokens) if at <= end - 3 * MARGIN), 0)
    if not expected or first < end - WINDOW // 2:
        return None
    # Only BPE decides locally. Unigram weighs a whole word, which must therefore end here.
    has_word_end = " " in text[end - 2 * MARGIN : end - MARGIN].strip()
    if type(backend.model).__name__ != "BPE" and not has_word_end:
        return None
    # In a run of one character, where tokens fall depends on where the run starts.
    for start in range(first, first + _STARTS_TO_TRY):
        following = _tokens(backend, text, start, start + WINDOW)
        if stretch(following) == expected:
            return start, following
    return None
