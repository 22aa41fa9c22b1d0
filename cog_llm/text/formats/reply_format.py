"""A model's whole format, compiled for its tokenizer."""

from collections.abc import Sequence

from ..reasoning import ReasoningFormat, ReasoningMarkers
from ..special_tokens import SpecialTokens
from ..tokenizer import Tokenizer
from ..tool_parser.format import CallFormat
from ..tool_parser.reader import CallReader, FormatReader
from .declared import DeclaredCalls, DeclaredReader
from .known import BARE_JSON, HERMES, THINK


class ReplyFormat:
    """The markers of a model's reasoning, and the readers of its tool calls.

    Any model may also write `<think>` or Hermes' calls, as fine-tunes do without saying so.
    `sample` is a call, whose special tokens must be seen even where the format skips them.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        reasoning: ReasoningFormat = THINK,
        calls: Sequence[CallFormat | DeclaredCalls] = (),
        *,
        thinks: bool = False,
        source: str = "",
        sample: str = "",
        reads_calls: bool = True,
    ) -> None:
        self.reasoning = reasoning
        self.thinks = thinks  # the model is known to
        self.reads_calls = reads_calls  # False if the model has a format that is none of these
        self._source = source
        self._own_calls = calls
        all_calls = [*calls, *(form for form in (HERMES, BARE_JSON) if form not in calls)]
        self._spellings = list(reasoning.spellings())
        for form in all_calls:
            self._spellings += form.spellings()
        self._spellings.append(sample)
        tokens = []
        if tokenizer:
            for spelling in self._spellings:
                tokens += tokenizer.special_text.findall(spelling)
        self.special_tokens = SpecialTokens(tokens)
        self.markers = ReasoningMarkers(reasoning, self.special_tokens)
        self.readers = [reader_for(form, self.special_tokens) for form in all_calls]
        self.under_grammar = [reader_for(BARE_JSON, self.special_tokens)]

    def has_markup(self, marker: str) -> bool:
        """Say whether the marker is a part of the markup of reasoning or of a call."""
        return any(marker in spelling for spelling in self._spellings)

    @property
    def has_own_calls(self) -> bool:
        return bool(self._own_calls)

    @property
    def written(self) -> CallFormat:
        """The format in which we write calls, for a template that does not."""
        return next((form for form in self._own_calls if isinstance(form, CallFormat)), HERMES)

    def __str__(self) -> str:
        names = ", ".join(dict.fromkeys(form.name for form in self._own_calls)) or HERMES.name
        calls = names if self.reads_calls else "unknown"
        reasoning = self.reasoning.name if self.thinks else "none"
        source = f" (from {self._source})" if self._source else ""
        return f"tool calls: {calls}; reasoning: {reasoning}{source}"


def reader_for(form: CallFormat | DeclaredCalls, special_tokens: SpecialTokens) -> CallReader:
    if isinstance(form, CallFormat):
        return FormatReader(form, special_tokens)
    return DeclaredReader(form, special_tokens)
