"""One reply as it streams: shown, kept and timed."""

import sys
import time
from typing import Any

from .conversation import ChatTurn
from .screen import DIM, Flow, note

# Tokens that come this soon after the first have come along with it.
_TOGETHER_SECONDS = 0.05


class ShownReply:
    def __init__(self, turn: ChatTurn) -> None:
        self._turn = turn
        self._thought = Flow(sys.stderr, DIM)
        self._answer = Flow(sys.stdout)
        self._is_cut_off = False
        # Times, each with the tokens up to then.
        self._sent = self._first = self._last = (time.monotonic(), 0)

    def take(self, chunk: dict[str, Any]) -> None:
        tokens = (chunk.get("usage") or {}).get("completion_tokens")
        if tokens:
            self._last = (time.monotonic(), tokens)
            self._first = self._last if self._first is self._sent else self._first
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            thought = delta.get("reasoning_content") or delta.get("reasoning")
            if thought:
                if not self._turn.reasoning:
                    note("Thinking...")
                self._turn.reasoning += thought
                self._thought.add(thought)
            content = delta.get("content")
            if content:
                if self._turn.reasoning and not self._turn.content:
                    self._thought.end_line()
                    note("")
                self._turn.content += content
                self._answer.add(content)
            self._is_cut_off |= choice.get("finish_reason") == "length"

    def end(self) -> None:
        self._thought.end_line()
        self._answer.end_line()

    def facts(self) -> list[str]:
        facts = ["cut off at the token limit"] * self._is_cut_off
        if not self._turn.is_answered:
            facts.append("no answer, so later messages leave this one out")
        (ended, tokens) = self._last
        first = self._first
        if tokens:
            is_apart = ended - first[0] > _TOGETHER_SECONDS and tokens > first[1]
            began, before = first if is_apart else self._sent
            facts.append(f"{tokens} token{'s' * (tokens != 1)}")
            facts.append(f"{(tokens - before) / (ended - began):.1f} tokens/s")
        return facts
