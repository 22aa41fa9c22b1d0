"""Showing one reply as it streams, and its speed at the end."""

import sys
import time
from typing import NamedTuple

from ...system.openai_client import Delta
from .conversation import ChatTurn
from .screen import DIM, TextPrinter, note

# Tokens that come this soon after the first have come along with it.
_TOGETHER_SECONDS = 0.05


class _Progress(NamedTuple):
    time: float
    tokens: int  # up to then


class ReplyPrinter:
    """Prints a reply's chunks, and adds them to its turn of the chat."""

    def __init__(self, turn: ChatTurn) -> None:
        self._turn = turn
        self._reasoning = TextPrinter(sys.stderr, DIM)
        self._answer = TextPrinter(sys.stdout)
        self._is_cut_off = False
        self._sent = _Progress(time.monotonic(), 0)
        self._first = self._sent
        self._last = self._sent

    def add(self, delta: Delta) -> None:
        if delta.completion_tokens:
            self._last = _Progress(time.monotonic(), delta.completion_tokens)
            if self._first is self._sent:
                self._first = self._last
        if delta.reasoning:
            if not self._turn.reasoning:
                note("Thinking...")
            self._turn.reasoning += delta.reasoning
            self._reasoning.add(delta.reasoning)
        if delta.text:
            if self._turn.reasoning and not self._turn.content:
                self._reasoning.end_line()
                note("")
            self._turn.content += delta.text
            self._answer.add(delta.text)
        if delta.finish_reason == "length":
            self._is_cut_off = True

    def finish(self, outcome: str = "") -> None:
        """End the text, and print a summary. `outcome` says why the reply ended early."""
        self._reasoning.end_line()
        self._answer.end_line()
        facts = [outcome] if outcome else []
        if self._is_cut_off:
            facts.append("cut off at the token limit")
        if not self._turn.is_answered:
            facts.append("no answer, so later messages leave this one out")
        tokens = self._last.tokens
        if tokens:
            facts.append("1 token" if tokens == 1 else f"{tokens} tokens")
            facts.append(f"{self._tokens_per_second():.1f} tokens/s")
        if facts:
            note(f"[{'; '.join(facts)}]")

    def _tokens_per_second(self) -> float:
        """Count from the first token, or from the request if all tokens came together."""
        start = self._first
        last = self._last
        if last.time - start.time <= _TOGETHER_SECONDS or last.tokens <= start.tokens:
            start = self._sent
        return (last.tokens - start.tokens) / (last.time - start.time)
