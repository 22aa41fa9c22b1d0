"""The forms in which a template takes content, tools, calls and reasoning, found by trying each."""

import datetime
import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...errors import ChatTemplateError
from . import probes
from .encoder import ChatEncoder
from .probes import Message

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

# Template variables, but for "system", which is a field of the system message.
_TOOL_FIELDS = ("tools", "xml_tools", "functions", "system")
# Fields of a message, but for "parts", which is a part of its content.
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "tool_plan", "parts")
_ID_FORMS = {
    "any": re.compile(r".*", re.DOTALL),
    "nine": re.compile(r"[A-Za-z0-9]{9}"),
    "named": re.compile(r"functions\..+:\d+"),
}
# The variables with which templates switch thinking, and their values for off and for on.
_SWITCHES: dict[str, tuple[Any, Any]] = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "reasoning": (False, True),
    "thinking_budget": (0, -1),
    "thinking_mode": ("disabled", "enabled"),
}


@dataclass(frozen=True, slots=True)
class TemplateCapabilities:
    """What a chat template can show, and the form that it needs each thing in."""

    needs_variables: bool = False  # it fails unless some are set, if only to nothing
    roles_with_parts: frozenset[str] = frozenset()  # their content must be a list of parts
    tools_field: str = ""  # none if it shows no tools
    shows_calls: bool = False
    arguments_as_text: bool = False
    id_form: str = "any"
    calls_need_null: bool = False  # as their content
    reasoning_field: str = ""  # none if it shows no reasoning
    needs_reasoning: bool = False  # in every past reply, if only an empty one
    switches: tuple[str, ...] = ()
    uses_effort: bool = False
    efforts: tuple[str, ...] = EFFORTS  # those that it does not refuse

    @property
    def shows_tools(self) -> bool:
        return bool(self.tools_field)

    @property
    def probe_tools(self) -> list[Message]:
        return probes.TOOLS if self.shows_tools else []

    def thinking(self, on: bool) -> dict[str, Any]:
        """Return the variables that turn thinking on or off."""
        return {name: _SWITCHES[name][on] for name in self.switches}

    def try_render(
        self,
        encoder: ChatEncoder,
        messages: Sequence[Message],
        tools: Sequence[Message] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Render a chat in these forms, or return "" if the template refuses it."""
        messages, needed = self.normalize(messages, tools)
        try:
            return encoder.render(messages, needed | dict(variables or {})).text
        except ChatTemplateError:
            return ""

    def normalize(
        self, messages: Sequence[Message], tools: Sequence[Message]
    ) -> tuple[list[Message], dict[str, Any]]:
        """Return the messages in these forms, and the variables that go with them."""
        variables: dict[str, Any] = {}
        if self.needs_variables:
            variables = {"tools": [], "functions": "", "datetime": str(datetime.date.today())}
        if tools and self.tools_field == "system":
            if messages[0]["role"] != "system":
                messages = [{"role": "system", "content": ""}, *messages]
            messages = [messages[0] | {"tools": _functions_as_json(tools)}, *messages[1:]]
        elif tools and self.tools_field == "functions":
            variables["functions"] = _functions_as_json(tools)
        elif tools:
            variables[self.tools_field or "tools"] = list(tools)
        new_ids: dict[str, str] = {}
        call_numbers = itertools.count()
        return [self._normalize_message(m, new_ids, call_numbers) for m in messages], variables

    def _normalize_message(
        self, message: Message, new_ids: dict[str, str], call_numbers: Iterator[int]
    ) -> Message:
        message = dict(message)
        content = message["content"]
        reasoning = message.get("reasoning_content")
        if message["role"] in self.roles_with_parts and isinstance(content, str):
            message["content"] = [{"type": "text", "text": content}]
        if reasoning and self.reasoning_field == "parts":
            message["content"] = [{"type": "thinking", "thinking": reasoning}]
            if content:
                message["content"].append({"type": "text", "text": content})
        elif reasoning and self.reasoning_field:
            message[self.reasoning_field] = reasoning
        if self.needs_reasoning and message["role"] == "assistant":
            message.setdefault("reasoning_content", "")
        if message.get("tool_calls"):
            message["tool_calls"] = [
                self._normalize_call(call, new_ids, next(call_numbers))
                for call in message["tool_calls"]
            ]
            if self.calls_need_null and not content:
                message["content"] = None
        call_id = message.get("tool_call_id")
        if call_id is not None:
            message["tool_call_id"] = new_ids.get(call_id) or self._normalize_id(call_id, "", 0)
        return message

    def _normalize_call(self, call: Message, new_ids: dict[str, str], number: int) -> Message:
        function = dict(call["function"])
        if self.arguments_as_text:
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        new_ids[call["id"]] = self._normalize_id(call["id"], function["name"], number)
        return call | {"id": new_ids[call["id"]], "function": function}

    def _normalize_id(self, call_id: str, name: str, number: int) -> str:
        if _ID_FORMS[self.id_form].fullmatch(call_id):
            return call_id
        if self.id_form == "named":
            return f"functions.{name}:{number}" if name else call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _functions_as_json(tools: Sequence[Message]) -> str:
    return json.dumps([tool["function"] for tool in tools], ensure_ascii=False)


def probe(encoder: ChatEncoder) -> TemplateCapabilities:
    """Find a template's capabilities. Each step builds on what the earlier ones found."""
    found = TemplateCapabilities()
    if encoder.available:
        for step in (_probe_content, _probe_tools, _probe_calls, _probe_reasoning, _probe_switches):
            found = step(encoder, found)
    return found


def _has(text: str, *words: str) -> bool:
    return all(word in text.lower() for word in words)


def _probe_content(encoder: ChatEncoder, found: TemplateCapabilities) -> TemplateCapabilities:
    question = probes.question()
    chats = {
        "user": [question | {"content": probes.VALUE}],
        "system": [{"role": "system", "content": probes.VALUE}, question],
        "assistant": [question, probes.answer(content=probes.VALUE), question],
        "tool": [question, probes.answer(), {"role": "tool", "content": probes.VALUE}],
    }
    for role, messages in chats.items():
        for candidate in (
            found,
            replace(found, roles_with_parts=found.roles_with_parts | {role}),
            replace(found, needs_variables=True),
            replace(found, needs_reasoning=True),
        ):
            if _has(candidate.try_render(encoder, messages), probes.VALUE):
                found = candidate
                break
    return found


def _probe_tools(encoder: ChatEncoder, found: TemplateCapabilities) -> TemplateCapabilities:
    chats = [[probes.question()], [{"role": "system", "content": "Hi"}, probes.question()]]
    for field, messages in itertools.product(_TOOL_FIELDS, chats):
        candidate = replace(found, tools_field=field)
        if _has(candidate.try_render(encoder, messages, probes.TOOLS), *probes.TOOL_NAMES):
            return candidate
    return found


def _probe_calls(encoder: ChatEncoder, found: TemplateCapabilities) -> TemplateCapabilities:
    call_id = "call_0123456789abcdef01234567"
    name = "zqcalled"
    arguments = {"zqa": probes.VALUE}
    messages = [
        probes.question(),
        probes.answer(content="") | {"tool_calls": [probes.call(call_id, name, arguments)]},
        {"role": "tool", "tool_call_id": call_id, "content": probes.ANSWER},
    ]
    garbled = []
    for id_form, needs_null, as_text in itertools.product(_ID_FORMS, (False, True), (False, True)):
        candidate = replace(
            found,
            shows_calls=True,
            id_form=id_form,
            calls_need_null=needs_null,
            arguments_as_text=as_text,
        )
        text = candidate.try_render(encoder, messages, found.probe_tools)
        if _has(text, name, probes.VALUE):
            # Python's notation or escaped quotes show that it expected the other form.
            if str(arguments) not in text and '\\"zqa' not in text:
                return candidate
            garbled.append(candidate)
    return garbled[0] if garbled else found


def _probe_reasoning(encoder: ChatEncoder, found: TemplateCapabilities) -> TemplateCapabilities:
    replies = [probes.answer(probes.REASONING), probes.calling(1, probes.REASONING)]
    variables = {"add_generation_prompt": False, "enable_thinking": True}
    for field, reply in itertools.product(_REASONING_FIELDS, replies):
        candidate = replace(found, reasoning_field=field)
        messages = [probes.question(), reply]
        text = candidate.try_render(encoder, messages, found.probe_tools, variables)
        prints_raw_parts = _has(text, "thinking'") or _has(text, '"thinking"')
        if _has(text, probes.REASONING) and not prints_raw_parts:
            return candidate
    return found


def _probe_switches(encoder: ChatEncoder, found: TemplateCapabilities) -> TemplateCapabilities:
    def render(variables: Mapping[str, Any]) -> str:
        return found.try_render(encoder, [probes.question()], (), variables)

    switches = []
    for name, values in _SWITCHES.items():
        off, on = (render({name: value}) for value in values)
        if off and on and off != on:
            switches.append(name)
    found = replace(found, switches=tuple(switches))
    texts = {
        effort: render(found.thinking(effort != "none") | {"reasoning_effort": effort})
        for effort in EFFORTS
    }
    efforts = tuple(effort for effort, text in texts.items() if text) or EFFORTS
    levels = {texts[effort] for effort in efforts if effort != "none"}
    return replace(found, uses_effort=len(levels) > 1 or efforts != EFFORTS, efforts=efforts)
