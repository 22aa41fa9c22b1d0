"""One reply: token ids or text in, finished text out, and the decision that it has ended."""

from collections.abc import Collection, Sequence
from typing import Literal, Self, TypeVar

from .decoding import Decoder
from .stops import StopMatcher
from .tokenizer import Tokenizer

FinishReason = Literal["stop", "length"]

# Special tokens have no text in a reply, yet a stop may name them. For the matcher each such
# token stands as a surrogate, which neither decoded text nor a valid stop can contain.
_MARKERS = range(0xD800, 0xE000)
_WITHOUT_MARKERS = dict.fromkeys(_MARKERS)

T = TypeVar("T")


def _copied(original: T) -> T:
    """A shallow copy of an object with slots, several times as quick as `copy.copy`."""
    other = object.__new__(type(original))
    for kind in type(original).__mro__:
        for name in getattr(kind, "__slots__", ()):
            setattr(other, name, getattr(original, name))
    return other


class Reply:
    """A reply that the engine sends as text. Each piece counts as a token."""

    __slots__ = ("_keep_stop", "_stops", "ended_by_model", "finish_reason", "token_count")

    def __init__(self, stops: Sequence[str], *, keep_stop: bool = False) -> None:
        self.finish_reason: FinishReason | None = None
        self.ended_by_model = False  # rather than cut off by a stop or by max_tokens
        self.token_count = 0  # includes the token that ended the reply
        self._keep_stop = keep_stop
        self._stops = StopMatcher(stops)

    def copy(self) -> Self:
        """Another reply at the same point, without the cost of preparing the stops again."""
        other = _copied(self)
        other._stops = _copied(self._stops)
        return other

    @property
    def met_stop(self) -> bool:
        return self._stops.matched is not None

    def feed_text(self, text: str) -> str:
        """Take the next piece, and return the text that is ready to show."""
        self.token_count += 1
        return self._match(text)

    def finish(self, reason: FinishReason) -> str:
        """End the reply, and return what was held back."""
        self.finish_reason = reason
        return self._stops.flush()

    def _match(self, text: str) -> str:
        text = self._stops.feed(text)
        if self._stops.matched is not None:
            self.finish_reason = "stop"
            if self._keep_stop:
                text += self._stops.matched
        return text


class TokenReply(Reply):
    __slots__ = ("_decoder", "_end_ids", "_markers", "_max_tokens", "_min_tokens", "_stop_ids")

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        *,
        max_tokens: int,
        min_tokens: int = 0,
        end_ids: Collection[int] = (),
        stops: Sequence[str] = (),
        stop_ids: Collection[int] = (),
        keep_stop: bool = False,
        shown: Sequence[str] = (),
        keep_space: bool = False,
    ) -> None:
        """`shown` names special tokens whose text a later stage needs."""
        self._max_tokens = max_tokens
        self._min_tokens = min_tokens
        self._end_ids = frozenset(end_ids)
        self._stop_ids = frozenset(stop_ids)
        self._decoder = Decoder(tokenizer.token_bytes, prompt_ids, keep_space=keep_space)
        special = tokenizer.special_text
        named = sorted({text for stop in stops for text in special.findall(stop)})
        marks = dict(zip(named, map(chr, _MARKERS), strict=False))
        marks |= {text: text for text in shown if text in tokenizer.special_ids}
        self._markers = {tokenizer.special_ids[text]: mark for text, mark in marks.items()}
        marked = [special.sub(lambda match: marks.get(match[0], match[0]), s) for s in stops]
        super().__init__([*stops, *marked], keep_stop=keep_stop)

    def copy(self) -> Self:
        other = super().copy()
        other._decoder = _copied(self._decoder)
        return other

    def feed(self, token_id: int) -> str:
        """Take the next token, and return the text that is ready to show."""
        self.token_count += 1
        if token_id in self._end_ids and self.token_count > self._min_tokens:
            self.ended_by_model = True
            return self.finish("stop")
        is_stop = token_id in self._stop_ids
        if is_stop and not self._keep_stop:
            return self.finish("stop")
        text = self._visible(
            self._match(self._markers.get(token_id) or self._decoder.feed(token_id))
        )
        if self.finish_reason is None and (is_stop or self.token_count >= self._max_tokens):
            text += self.finish("stop" if is_stop else "length")
        return text

    def finish(self, reason: FinishReason) -> str:
        self.finish_reason = reason
        return self._visible(self._match(self._decoder.flush()) + self._stops.flush())

    def _visible(self, text: str) -> str:
        return text.translate(_WITHOUT_MARKERS) if self._markers else text
