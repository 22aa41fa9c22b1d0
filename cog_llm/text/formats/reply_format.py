"""A model's whole format, made ready for its tokenizer."""

from collections.abc import Iterable, Sequence

from ..reasoning import ReasoningFormat, ReasoningMarkers
from ..special_tokens import Marks
from ..tokenizer import Tokenizer
from ..tool_parser.format import CallFormat
from ..tool_parser.reader import CallReader, FormatReader
from .declared import DeclaredCalls
from .known import BARE_JSON, HERMES, THINK


class ReplyFormat:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        thought: ReasoningFormat = THINK,
        calls: Sequence[CallFormat | DeclaredCalls] = (),
        *,
        thinks: bool = False,
        source: str = "",
        sample: str = "",
        reads_calls: bool = True,
    ) -> None:
        """Any model may write `<think>` or Hermes' calls, as fine-tunes do without saying so.

        `sample` is a call, whose special tokens must be seen even where the format skips them.
        """
        self.thought = thought
        self.thinks = thinks  # the model is known to
        self.reads_calls = reads_calls  # False if the model has a format that is none of these
        self._source = source
        self._own_calls = calls
        every = [*calls, *(form for form in (HERMES, BARE_JSON) if form not in calls)]
        spellings = [*thought.spellings(), *(text for form in every for text in form.spellings())]
        self._spellings = [*spellings, sample]
        self.marks = marks = Marks(_specials(tokenizer, self._spellings))
        self.markers = ReasoningMarkers(thought, marks)
        self.readers: list[CallReader] = [
            FormatReader(form, marks) if isinstance(form, CallFormat) else form.reader(marks)
            for form in every
        ]
        self.under_grammar: list[CallReader] = [FormatReader(BARE_JSON, marks)]

    def has_markup(self, marker: str) -> bool:
        """Say whether the marker is a part of a thought's or a call's markup."""
        return any(marker in spelling for spelling in self._spellings)

    @property
    def has_own_calls(self) -> bool:
        return bool(self._own_calls)

    @property
    def written(self) -> CallFormat:
        """The format in which we write calls, for a template that does not."""
        return next((form for form in self._own_calls if isinstance(form, CallFormat)), HERMES)

    def __str__(self) -> str:
        calls = ", ".join(dict.fromkeys(form.name for form in self._own_calls)) or HERMES.name
        thought = self.thought.name if self.thinks else "none"
        source = f" (from {self._source})" if self._source else ""
        return (
            f"tool calls: {calls if self.reads_calls else 'unknown'}; reasoning: {thought}{source}"
        )


def _specials(tokenizer: Tokenizer | None, spellings: Iterable[str]) -> list[str]:
    return (
        [t for text in spellings for t in tokenizer.special_text.findall(text)] if tokenizer else []
    )
