"""Rendering a chat with the fewest repairs that bring all of it into the prompt.

What a template drops depends on where a message stands. So the probe has the chat's own shape, with
a made-up word for each text, and the result is kept for the next chat of that shape.
"""

import contextlib
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from ...errors import ChatTemplateError
from ..formats.reply_format import ReplyFormat
from ..reasoning import CLOSE, OPEN
from . import probes
from . import repairs as r
from .capabilities import TemplateCapabilities
from .encoder import ChatEncoder, RenderedChat
from .probes import Message
from .shield import Shield

_WORD = re.compile(r"zq\d+z")
_MAX_KEPT_TURNS = 200
_AS_TEXT = (r.calls_in_text, r.results_as_user)
# The order in which we try to do without them. Some can only go together.
_TO_SPARE: Sequence[Sequence[r.Repair]] = [
    (*_AS_TEXT, r.text_apart_from_calls, r.one_call_a_turn),
    (*_AS_TEXT, r.text_apart_from_calls),
    (*_AS_TEXT, r.one_call_a_turn),
    _AS_TEXT,
    *zip((*_AS_TEXT, r.tools_in_text, r.system_as_user, r.late_system_as_user)),
    *zip((r.one_call_a_turn, r.text_apart_from_calls, r.alternating, r.user_first)),
    *zip((r.named_results, r.full_tools, r.one_system, r.names_in_text)),
]


class _Turn(NamedTuple):
    role: str
    has_content: bool
    has_reasoned: bool
    has_name: bool
    states_name: bool  # one that is not only that of its call
    calls: int


@dataclass(frozen=True, slots=True)
class _Shape:
    turns: tuple[_Turn, ...]
    has_tools: bool
    may_call: bool
    switches: tuple[tuple[str, Any], ...]


@dataclass(frozen=True, slots=True)
class Fitted:
    chat: RenderedChat
    is_whole: bool  # False if no repair makes the template show all of it
    is_whole_as_given: bool  # False if the template would drop a part but for a repair


class _Choice(NamedTuple):
    repairs: frozenset[r.Repair]
    is_whole: bool
    is_whole_as_given: bool


class Fitter:
    def __init__(self, chat: ChatEncoder, traits: TemplateCapabilities, form: ReplyFormat) -> None:
        self.chat = chat
        self.traits = traits
        self.format = form
        opens = form.thought.opens
        closes = form.thought.closes
        pairs = itertools.product(opens, closes)
        own_tags = [(a, b) for a, b in pairs if isinstance(a, str) and isinstance(b, str)]
        self._reasoning_tags = [(OPEN, CLOSE), *own_tags]
        self._shield = Shield(chat, self._reasoning_tags)
        self._repairs_for = lru_cache(maxsize=256)(self._choose)

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        tools: Sequence[Message] = (),
        may_call: bool = True,
    ) -> Fitted:
        is_native = OPEN in self.format.thought.opens and OPEN not in self.format.marks.of
        if self.traits.reasoning_place and not is_native:
            messages = [*map(_with_reasoning_apart, messages[:-1]), messages[-1]]
        switches = tuple((k, v) for k, v in variables.items() if isinstance(v, bool))
        shape = _Shape(_turns(messages), bool(tools), may_call, switches)
        is_small = len(shape.turns) + len(switches) <= _MAX_KEPT_TURNS
        chosen, *wholeness = self._repairs_for(shape) if is_small else self._choose(shape)
        chat = self._chat(messages, tools, may_call)
        try:
            return Fitted(self._render(chat, chosen, variables), *wholeness)
        except ChatTemplateError:
            # The probe's tools are tame, and a template may fail on the caller's.
            for more in ({r.full_tools}, {r.tools_in_text}, set(r.REPAIRS)):
                with contextlib.suppress(ChatTemplateError):
                    return Fitted(self._render(chat, chosen | more, variables), *wholeness)
            raise

    def _chat(
        self, messages: Sequence[Message], tools: Sequence[Message], may_call: bool
    ) -> r.Chat:
        written = self.format.written
        trusted = self.chat.trusted
        return r.Chat(messages, tools, may_call, written, trusted, self._reasoning_tags)

    def _render(
        self, chat: r.Chat, chosen: frozenset[r.Repair], variables: Mapping[str, Any]
    ) -> RenderedChat:
        has_markers = self._shield.is_needed(chat.messages)
        chat = r.repaired(chat, chosen) if chosen else chat
        messages, needed = self.traits.normalize(chat.messages, chat.tools)
        rendered = self.chat.render(messages, needed | dict(variables))
        if has_markers:
            shielded = self.chat.render(messages, needed | dict(variables), self._shield.apply)
            if len(shielded.text) > len(rendered.text):  # so the template has cut something out
                return shielded
        return rendered

    def _choose(self, shape: _Shape) -> _Choice:
        messages, words = _probe(shape.turns)
        tools = probes.TOOLS[:1] if shape.has_tools else []
        listed = probes.LISTED if tools and shape.may_call else ()
        chat = self._chat(messages, tools, shape.may_call)

        def lost(chosen: frozenset[r.Repair]) -> float:
            try:
                text = self._render(chat, chosen, dict(shape.switches)).text.lower()
            except ChatTemplateError:
                return math.inf
            return len(words - set(_WORD.findall(text))) + sum(word not in text for word in listed)

        needed: frozenset[r.Repair] = frozenset()
        # A template that prints any role as it is would show a result under one that it never saw.
        is_blind = not (self.traits.shows_tools or self.traits.shows_calls)
        if is_blind and (tools or any(turn.calls for turn in shape.turns)):
            needed = frozenset({r.results_as_user})
        as_given = lost(needed)
        if not as_given:
            return _Choice(needed, True, True)
        least = lost(chosen := frozenset(r.REPAIRS))
        for spared in _TO_SPARE:
            fewer = chosen.difference(spared) | needed
            if fewer != chosen and (count := lost(fewer)) <= least:
                chosen = fewer
                least = count
        is_refused = as_given == math.inf  # which is an error of its own, and not a loss
        if as_given <= least:
            return _Choice(needed, is_refused, is_refused)
        return _Choice(chosen, not least, is_refused)


def _with_reasoning_apart(message: Message) -> Message:
    """A reply that we gave as one text has its thought in tags that the model would not know."""
    if message["role"] == "assistant" and message["content"].startswith(OPEN):
        thought, found, answer = message["content"].removeprefix(OPEN).partition(CLOSE)
        if found and "reasoning_content" not in message:
            return message | {"reasoning_content": thought.strip(), "content": answer.lstrip("\n")}
    return message


def _turns(messages: Sequence[Message]) -> tuple[_Turn, ...]:
    """A chat's shape, without the exchanges that only repeat the one before."""
    kept: list[tuple[_Turn, ...]] = []
    names = iter(r.stated_names(messages))
    for step in r.steps(messages):
        kept.append(tuple(_turn(message, next(names)) for message in step))
        for size in (2, 4):
            if len(kept) >= 2 * size + 2 and kept[-size:] == kept[-2 * size : -size]:
                del kept[-size:]
    return tuple(itertools.chain(*kept))


def _turn(message: Message, stated_name: str) -> _Turn:
    get = message.get
    has = bool(get("content")), bool(get("reasoning_content")), bool(get("name"))
    return _Turn(message["role"], *has, bool(stated_name), len(get("tool_calls", ())))


def _probe(turns: Sequence[_Turn]) -> tuple[list[Message], set[str]]:
    """Messages of that shape, and the words that must reach the prompt."""
    words: set[str] = set()

    def word() -> str:
        words.add(made := f"zq{len(words)}z")
        return made

    messages: list[Message] = []
    unanswered: list[str] = []
    called: dict[str, str] = {}
    for turn in turns:
        message: Message = {"role": turn.role, "content": word() if turn.has_content else ""}
        message |= {"reasoning_content": probes.THOUGHT} if turn.has_reasoned else {}
        message |= {"name": word()} if turn.states_name else {}
        if turn.calls:
            unanswered = [f"call_{len(words)}_{number}" for number in range(turn.calls)]
            called |= {call_id: word() for call_id in unanswered}
            message["tool_calls"] = [probes.call(i, called[i], {"zqa": word()}) for i in unanswered]
            unanswered.reverse()
        elif turn.role in probes.RESULT_ROLES:
            message["tool_call_id"] = unanswered.pop() if unanswered else "call_unknown"
            if turn.has_name and not turn.states_name:
                message["name"] = called.get(message["tool_call_id"], "zqname")
        messages.append(message)
    return messages, words
