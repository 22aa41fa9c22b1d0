"""The forms in which a template takes content, tools, calls and thoughts, found by trying each."""

import datetime
import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from ...errors import ChatTemplateError
from . import probes
from .encoder import ChatEncoder
from .probes import Message

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_TOOL_PLACES = ("tools", "xml_tools", "functions", "system")
_REASONING_PLACES = ("reasoning_content", "thinking", "reasoning", "tool_plan", "parts")
_ID_FORMS = {"nine": re.compile(r"[A-Za-z0-9]{9}"), "named": re.compile(r"functions\..+:\d+")}
# The variables with which templates switch thinking, and their values for off and for on.
_SWITCHES: dict[str, tuple[Any, Any]] = {
    **dict.fromkeys(("enable_thinking", "thinking", "reasoning"), (False, True)),
    "thinking_budget": (0, -1),
    "thinking_mode": ("disabled", "enabled"),
}


@dataclass(frozen=True, slots=True)
class TemplateCapabilities:
    needs_blanks: bool = False  # it fails unless some variables are set, if only to nothing
    roles_with_parts: frozenset[str] = frozenset()
    tool_place: str = ""  # none if it shows no tools
    shows_calls: bool = False
    arguments_as_text: bool = False
    ids: Literal["any", "nine", "named"] = "any"
    calls_need_null: bool = False  # as their content
    reasoning_place: str = ""
    needs_reasoning: bool = False  # in every past reply, if only an empty one
    switches: tuple[str, ...] = ()
    uses_effort: bool = False
    efforts: tuple[str, ...] = EFFORTS  # those that it does not refuse

    @property
    def shows_tools(self) -> bool:
        return bool(self.tool_place)

    @property
    def probe_tools(self) -> list[Message]:
        return probes.TOOLS if self.shows_tools else []

    def thinking(self, on: bool) -> dict[str, Any]:
        return {name: _SWITCHES[name][on] for name in self.switches}

    def normalize(
        self, messages: Sequence[Message], tools: Sequence[Message]
    ) -> tuple[list[Message], dict[str, Any]]:
        """The messages in these forms, and the variables that go with them."""
        variables: dict[str, Any] = {}
        if self.needs_blanks:
            variables = {"tools": [], "functions": "", "datetime": str(datetime.date.today())}
        if tools and self.tool_place == "system":
            has_own = messages[0]["role"] == "system"
            first = messages[0] if has_own else {"role": "system", "content": ""}
            listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
            messages = [first | {"tools": listed}, *messages[has_own:]]
        elif tools and self.tool_place == "functions":
            variables["functions"] = json.dumps([t["function"] for t in tools], ensure_ascii=False)
        elif tools:
            variables[self.tool_place or "tools"] = list(tools)
        ids: dict[str, str] = {}
        numbers = itertools.count()
        return [self._dressed(message, ids, numbers) for message in messages], variables

    def _dressed(self, message: Message, ids: dict[str, str], numbers: Any) -> Message:
        message = dict(message)
        content = message["content"]
        thought = message.get("reasoning_content")
        if message["role"] in self.roles_with_parts and isinstance(content, str):
            message["content"] = [{"type": "text", "text": content}]
        if thought and self.reasoning_place == "parts":
            said = [{"type": "text", "text": content}] if content else []
            message["content"] = [{"type": "thinking", "thinking": thought}, *said]
        elif thought and self.reasoning_place:
            message[self.reasoning_place] = thought
        if self.needs_reasoning and message["role"] == "assistant":
            message.setdefault("reasoning_content", "")
        calls = message.get("tool_calls")
        if calls:
            message["tool_calls"] = [self._call(call, ids, next(numbers)) for call in calls]
            if self.calls_need_null and not content:
                message["content"] = None
        given = message.get("tool_call_id")
        if given is not None:
            message["tool_call_id"] = ids.get(given) or self._id(given, "", 0)
        return message

    def _call(self, call: Message, ids: dict[str, str], number: int) -> Message:
        function = dict(call["function"])
        if self.arguments_as_text:
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        ids[call["id"]] = self._id(call["id"], function["name"], number)
        return call | {"id": ids[call["id"]], "function": function}

    def _id(self, given: str, name: str, number: int) -> str:
        if self.ids == "any" or _ID_FORMS[self.ids].fullmatch(given):
            return given
        if self.ids == "named":
            return f"functions.{name}:{number}" if name else given
        return hashlib.sha256(given.encode()).hexdigest()[:9]

    def shown(
        self,
        chat: ChatEncoder,
        messages: Sequence[Message],
        tools: Sequence[Message] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> str | None:
        """What the template renders, or None if it refuses."""
        messages, needed = self.normalize(messages, tools)
        try:
            return chat.render(messages, needed | dict(variables or {})).text
        except ChatTemplateError:
            return None


def probe(chat: ChatEncoder) -> TemplateCapabilities:
    traits = TemplateCapabilities()
    if chat.available:
        for find in (_content, _tools, _calls, _thoughts, _switches):
            traits = find(chat, traits)
    return traits


def _has(text: str | None, *words: str) -> bool:
    return text is not None and all(word in text.lower() for word in words)


def _content(chat: ChatEncoder, traits: TemplateCapabilities) -> TemplateCapabilities:
    question = probes.question()
    chats = {
        "user": [question | {"content": probes.VALUE}],
        "system": [{"role": "system", "content": probes.VALUE}, question],
        "assistant": [question, probes.answer(content=probes.VALUE), question],
        "tool": [question, probes.answer(), {"role": "tool", "content": probes.VALUE}],
    }
    for role, messages in chats.items():
        in_parts = replace(traits, roles_with_parts=traits.roles_with_parts | {role})
        forms = [traits, in_parts, replace(traits, needs_blanks=True)]
        forms.append(replace(traits, needs_reasoning=True))
        traits = next((t for t in forms if _has(t.shown(chat, messages), probes.VALUE)), traits)
    return traits


def _tools(chat: ChatEncoder, traits: TemplateCapabilities) -> TemplateCapabilities:
    chats = [probes.question()], [{"role": "system", "content": "Hi"}, probes.question()]
    for place, messages in itertools.product(_TOOL_PLACES, chats):
        tried = replace(traits, tool_place=place)
        if _has(tried.shown(chat, messages, probes.TOOLS), *probes.TOOL_NAMES):
            return tried
    return traits


def _calls(chat: ChatEncoder, traits: TemplateCapabilities) -> TemplateCapabilities:
    call_id = "call_0123456789abcdef01234567"
    name = "zqcalled"
    arguments = {"zqa": probes.VALUE}
    messages = [
        probes.question(),
        probes.answer(content="") | {"tool_calls": [probes.call(call_id, name, arguments)]},
        {"role": "tool", "tool_call_id": call_id, "content": probes.ANSWER},
    ]
    found = []
    for ids, null, as_text in itertools.product(("any", "nine", "named"), *[(False, True)] * 2):
        form: dict[str, Any] = {"ids": ids, "calls_need_null": null, "arguments_as_text": as_text}
        tried = replace(traits, shows_calls=True, **form)
        text = tried.shown(chat, messages, traits.probe_tools)
        if text and _has(text, name, probes.VALUE):
            # Python's notation or escaped quotes show that it expected the other form.
            is_garbled = str(arguments) in text or '\\"zqa' in text
            if not is_garbled:
                return tried
            found.append(tried)
    return found[0] if found else traits


def _thoughts(chat: ChatEncoder, traits: TemplateCapabilities) -> TemplateCapabilities:
    replies = [probes.answer(probes.THOUGHT), probes.calling(1, probes.THOUGHT)]
    variables = {"add_generation_prompt": False, "enable_thinking": True}
    for place, reply in itertools.product(_REASONING_PLACES, replies):
        tried = replace(traits, reasoning_place=place)
        text = tried.shown(chat, [probes.question(), reply], traits.probe_tools, variables)
        if (
            _has(text, probes.THOUGHT)
            and not _has(text, "thinking'")
            and not _has(text, '"thinking"')
        ):
            return tried
    return traits


def _switches(chat: ChatEncoder, traits: TemplateCapabilities) -> TemplateCapabilities:
    def shown(**variables: Any) -> str | None:
        return traits.shown(chat, [probes.question()], (), variables)

    switches = []
    for name, values in _SWITCHES.items():
        off, on = (shown(**{name: value}) for value in values)
        switches += [name] if off and on and off != on else []
    traits = replace(traits, switches=tuple(switches))
    texts = {e: shown(**traits.thinking(e != "none"), reasoning_effort=e) for e in EFFORTS}
    efforts = tuple(effort for effort, text in texts.items() if text) or EFFORTS
    levels = {texts[effort] for effort in efforts if effort != "none"}
    return replace(traits, uses_effort=len(levels) > 1 or efforts != EFFORTS, efforts=efforts)
