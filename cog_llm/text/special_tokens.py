"""Special tokens inside decoded text.

A special token has no text in a reply, yet a stop or a format may name it. Each such token is then
represented by a placeholder: one surrogate character, which decoded text cannot contain. So a
special token that the model only spells out stays text.
"""

from collections.abc import Iterable

from .tokenizer import any_of

_SURROGATES = range(0xD800, 0xE000)


def is_placeholder(char: str) -> bool:
    return ord(char) in _SURROGATES


class SpecialTokens:
    """The special tokens that matter in a reply, each with its placeholder."""

    def __init__(self, tokens: Iterable[str] = (), *, are_shown: bool = False) -> None:
        self.are_shown = are_shown  # those that turn out to be no markup reach the reader
        self.placeholders = dict(zip(dict.fromkeys(tokens), map(chr, _SURROGATES), strict=False))
        self._pattern = any_of(self.placeholders)
        self._spellings = {
            ord(placeholder): token for token, placeholder in self.placeholders.items()
        }
        self._displayed = self._spellings if are_shown else dict.fromkeys(self._spellings)

    def plus(self, tokens: Iterable[str]) -> "SpecialTokens":
        """Return a set with these tokens too. Existing placeholders keep their meaning."""
        more = sorted(set(tokens) - self.placeholders.keys())
        return (
            SpecialTokens([*self.placeholders, *more], are_shown=self.are_shown) if more else self
        )

    def to_placeholders(self, text: str) -> str:
        """Replace the text of each special token with its placeholder."""
        return self._pattern.sub(lambda match: self.placeholders[match[0]], text)

    def spell(self, text: str) -> str:
        """Replace each placeholder with the text of its special token."""
        return text if text.isascii() else text.translate(self._spellings)

    def display(self, text: str) -> str:
        """Return the text for the reader, with placeholders removed or else spelt out."""
        return text if text.isascii() else text.translate(self._displayed)
