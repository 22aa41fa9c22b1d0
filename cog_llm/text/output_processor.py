"""One reply: token ids or text in, its parts out, and the decision that it has ended."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from .answer import AnswerRules, AnswerStage, Part
from .detokenizer import Detokenizer
from .reasoning import OPEN, Reasoning, ReasoningMarkers, ReasoningParser, Start
from .tokenizer import Tokenizer

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Rules:
    answer: AnswerRules
    thought: ReasoningMarkers | None = None  # without them, all is the answer
    start: Start = Start.BEFORE
    opening: str = OPEN  # how to show a thought that the prompt opened


class OutputProcessor:
    """A reply that the engine sends as text. Each piece counts as a token."""

    def __init__(self, rules: Rules) -> None:
        self.parts: list[Part] = []  # for the reader to empty
        self.finish_reason: FinishReason | None = None
        self.ended_by_model = False  # rather than cut off by a stop or by max_tokens
        self.token_count = 0  # includes the token that ended the reply
        self.reasoning_tokens: set[int] = set()  # their places, with those of a thought's markup
        self.answer = AnswerStage(rules.answer, self.parts)
        self.splitter: ReasoningParser | None = None
        if rules.thought:
            self.splitter = ReasoningParser(rules.thought, rules.start, rules.opening)
        self._splits = self.splitter is not None  # false while it has nothing to look for
        self._settled = 0
        self._is_told = False  # the engine tells the thought from the answer itself
        self._hide = rules.answer.marks.hide
        self._thought: list[str] = []

    @property
    def is_thinking(self) -> bool:
        return self.splitter is not None and self.splitter.thinking

    @property
    def settled(self) -> int:
        """How many of the tokens are known to be the thought's or the answer's."""
        return self._settled if self._splits else self.token_count

    def feed_text(self, text: str, thought: str = "") -> None:
        self._resume_splitting()
        self.token_count += 1
        if thought and self.splitter:
            self._is_told = True
            self._route(self.splitter.think(thought))
        if text and self.splitter and self._is_told:
            self.splitter.end_reasoning()
        self._add(text)
        if self.answer.is_over:
            self.finish("stop")

    def begin_answer(self) -> None:
        """From here on all is the answer, exactly as it is written."""
        if self.splitter and self._splits:
            self._route(self.splitter.finish())
        self.splitter = None
        self._splits = False

    def finish(self, reason: FinishReason) -> None:
        """End the reply, and give up what was held back."""
        was_thinking = self.is_thinking
        self.begin_answer()
        if was_thinking and self.ended_by_model:
            self.answer.add_calls_at_the_end_of("".join(self._thought))
        self.answer.finish()
        self.finish_reason = "stop" if self.answer.is_over else reason
        if self.answer.is_over:
            self.ended_by_model = not self.answer.met_stop  # it has made its one call

    def _resume_splitting(self) -> None:
        self._settled = self.settled
        self._splits = self.splitter is not None

    def _add(self, text: str) -> None:
        if not (self._splits and (splitter := self.splitter)):
            self.answer.add(text)
        elif text or splitter.thinking:
            self._route(splitter.feed(text))
            self._splits = not splitter.is_idle

    def _route(self, parts: Sequence[str | Reasoning]) -> None:
        splitter = self.splitter
        has_answer = False
        assert splitter
        for part in parts:
            if isinstance(part, str):
                self.answer.add(part)
                has_answer = True
            elif not self.answer.is_over:
                self._thought.append(part.text)
                if not part.inline.isascii():
                    part = Reasoning(self._hide(part.text), self._hide(part.inline))
                self.parts.append(part)
        if splitter.thinking or (splitter.is_after_reasoning and not (has_answer or splitter.held)):
            self.reasoning_tokens.update(range(self._settled, self.token_count))
        elif not has_answer:
            return
        self._settled = self.token_count


class TokenOutputProcessor(OutputProcessor):
    def __init__(
        self,
        rules: Rules,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        *,
        max_tokens: int,
        min_tokens: int = 0,
        end_ids: Collection[int] = (),
        stop_ids: Collection[int] = (),
        keep_space: bool = False,
    ) -> None:
        super().__init__(rules)
        self._max_tokens = max_tokens
        self._min_tokens = min_tokens
        self._end_ids = end_ids
        self._stop_ids = stop_ids
        self._keep_stop = rules.answer.keep_stop
        self._marks = {tokenizer.special_ids[t]: mark for t, mark in rules.answer.marks.of.items()}
        self._shows_specials = rules.answer.marks.are_shown
        may_spell = self._shows_specials or rules.answer.offer
        self._spellings = tokenizer.special_spellings if may_spell else {}
        self._notable = frozenset((*end_ids, *stop_ids, *self._marks, *self._spellings))
        self._decoder = Detokenizer(tokenizer.token_bytes, prompt_ids, keep_space=keep_space)

    @property
    def is_inside_character(self) -> bool:
        return self._decoder.is_inside_character

    def would_end_reasoning(self, token_id: int) -> bool:
        """Whether this token would end the reply, or be the first of its answer."""
        assert self.splitter
        text = self._marks.get(token_id) or self._decoder.peek(token_id)
        return token_id in self._end_ids or self.splitter.would_answer(text)

    def feed(self, token_id: int) -> None:
        if token_id in self._notable:
            self._feed_notable(token_id)
            if self.finish_reason:
                return
        else:
            self.token_count += 1
            (self._add if self._splits else self.answer.add)(self._decoder.feed(token_id))
        if self.answer.is_over or self.token_count >= self._max_tokens:
            self.finish("length")

    def feed_if_plain(self, token_ids: Sequence[int]) -> bool:
        """Take them all at once, if they are only more of the answer. Otherwise take none."""
        count = self.token_count + len(token_ids)
        if self._splits or count >= self._max_tokens or not self._notable.isdisjoint(token_ids):
            return False
        text = self._decoder.whole_text(token_ids)
        if text is None or not self.answer.add_if_plain(text):
            return False
        self.token_count = count
        return True

    def _feed_notable(self, token_id: int) -> None:
        self._resume_splitting()
        self.token_count += 1
        if token_id in self._end_ids and self.token_count > self._min_tokens:
            self.ended_by_model = True
            self.finish("stop")
            return
        is_stop = token_id in self._stop_ids
        if self._keep_stop or not is_stop:
            self.answer.has_marks |= token_id in self._marks
            self._add(self._text_of(token_id))
        if is_stop:
            self.finish("stop")

    def _text_of(self, token_id: int) -> str:
        mark = self._marks.get(token_id)
        if mark:
            return mark
        if token_id in self._spellings and (self._shows_specials or self.answer.is_in_arguments):
            return self._decoder.flush() + self._spellings[token_id]
        return self._decoder.feed(token_id)

    def finish(self, reason: FinishReason) -> None:
        self._add(self._decoder.flush())
        super().finish(reason)
