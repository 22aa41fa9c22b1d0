"""Interrupts a reply to close reasoning that is too long, or to switch its grammar on.

Either way the engine's request is dropped, a few tokens are added, and another request goes on from
the ids so far. That needs nothing of the engine, and its prefix cache makes it cheap.
"""

from dataclasses import dataclass

from ..text.output_processor import TokenOutputProcessor
from ..text.reasoning import ReasoningMarkers
from ..text.tokenizer import Tokenizer

# Reasoning may run this far over its budget to finish a character.
GRACE_TOKENS = 3


@dataclass(frozen=True, slots=True)
class ReasoningBudget:
    """Says where a reply's reasoning must end, and with which tokens."""

    tokenizer: Tokenizer
    markers: ReasoningMarkers
    budget: int  # tokens of reasoning
    holds_grammar: bool  # the grammar applies only after the reasoning
    may_call: bool

    def stops_before(self, reply: TokenOutputProcessor, token_id: int) -> bool:
        return self.holds_grammar and reply.would_end_reasoning(token_id)

    def stops_after(self, reply: TokenOutputProcessor) -> bool:
        if not reply.is_thinking:
            return (
                self.holds_grammar
                and reply.reasoning_parser is not None
                and reply.reasoning_parser.has_reasoned
            )
        over = len(reply.reasoning_tokens) - self.budget
        return over >= (GRACE_TOKENS if reply.is_inside_character else 0)

    def insertion(self, reply: TokenOutputProcessor, is_first: bool) -> list[int]:
        """Return the tokens that take the reply to where its answer begins."""
        form = self.markers.form
        reasoning_parser = reply.reasoning_parser
        assert reasoning_parser
        closing = form.closing if reasoning_parser.thinking else ""
        lead = form.lead
        # The markup before an answer would rule out a call. A model that thinks again gets it.
        if lead.strip() and self.may_call and is_first and not self.holds_grammar:
            lead = ""
        if not reasoning_parser.thinking and reasoning_parser.has_reasoned:
            closing = form.closing.partition(str(form.closes[0]))[2]
        elif not reasoning_parser.thinking:
            lead = lead if lead.strip() else ""
        text = closing + lead
        begun = self.markers.special_tokens.spell(reasoning_parser.held)
        if begun and text.lstrip().startswith(begun):
            text = text.lstrip().removeprefix(begun)
        return self.tokenizer.encode_further(text)
