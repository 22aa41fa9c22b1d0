"""Ways to rewrite a chat for a template that would drop or refuse a part of it.

With all of them, a chat is plain text in turns of user and assistant, which every template takes.
"""

import itertools
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..formats.known import HERMES
from ..tool_calls import CLOSE, OPEN
from ..tool_parser.format import CallFormat
from .marker_escaper import ReasoningTags, split_reasoning
from .probes import RESULT_ROLES, Message


@dataclass(frozen=True, slots=True)
class Conversation:
    """A chat's messages and tools, with the model's markup that repairs need."""

    messages: Sequence[Message]
    tools: Sequence[Message]
    may_call: bool
    call_format: CallFormat
    trusted: Callable[[str], str]  # lets our own markup keep its special tokens
    reasoning_tags: ReasoningTags

    def write_calls(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Write calls, given by name and arguments, as the model would."""
        parts = self.call_format.written(calls)
        return "".join(self.trusted(markup) + text for markup, text in parts)


Repair = Callable[[Conversation], Conversation]


def names_in_text(chat: Conversation) -> Conversation:
    """Begin a participant's text with their name, after any reasoning."""
    messages = []
    for message, name in zip(chat.messages, participant_names(chat.messages), strict=True):
        if name:
            reasoning, text = split_reasoning(message, chat.reasoning_tags)
            text = f"{name}: {text}" if text else f"{name}:"
            message = message | {"content": reasoning + text}
        messages.append(message)
    return replace(chat, messages=messages)


def one_system(chat: Conversation) -> Conversation:
    """Merge the opening system messages."""
    system, rest = _split_system(chat)
    return replace(chat, messages=[_merge(system), *rest]) if system else chat


def full_tools(chat: Conversation) -> Conversation:
    """Give each tool the fields that are optional to OpenAI."""

    def described(item: Any) -> Any:
        return item | {"description": item.get("description") or ""} if type(item) is dict else item

    tools = []
    for tool in chat.tools:
        function = tool["function"]
        schema = {"type": "object", "required": []} | (function.get("parameters") or {})
        properties = schema.get("properties", {})
        if isinstance(properties, dict):
            schema["properties"] = {key: described(item) for key, item in properties.items()}
        tools.append(tool | {"function": dict(described(function), parameters=schema)})
    return replace(chat, tools=tools)


def tools_in_text(chat: Conversation) -> Conversation:
    """List the tools in the system message, with an example of a call."""
    if not (chat.tools and chat.may_call):
        return replace(chat, tools=())
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in chat.tools)
    example = f'{OPEN}{{"name": <its name>, "arguments": <an object>}}{CLOSE}'
    if chat.call_format != HERMES:
        example = chat.write_calls([("function_name", {"argument_name": "value"})])
    text = f"You can call these functions:\n{listing}\n\nTo call one, reply with {example}"
    system, rest = _split_system(chat)
    first = _merge([*system[:1], {"role": "system", "content": text}])
    return replace(chat, messages=[first, *system[1:], *rest], tools=())


def late_system_as_user(chat: Conversation) -> Conversation:
    """Make the system messages that follow other turns the user's."""
    system, rest = _split_system(chat)
    rest = [m | {"role": "user"} if m["role"] == "system" else m for m in rest]
    return replace(chat, messages=system + rest)


def system_as_user(chat: Conversation) -> Conversation:
    """Put the opening system messages at the start of the user's first turn."""
    opening, rest = _split_system(chat)
    if not opening:
        return chat
    if rest and rest[0]["role"] == "user":
        opening.append(rest.pop(0))
    return replace(chat, messages=[_merge(opening) | {"role": "user"}, *rest])


def named_results(chat: Conversation) -> Conversation:
    """Give each result the role `tool`, and the name of its function."""
    messages = []
    for message, name in zip(chat.messages, _called_names(chat.messages), strict=True):
        if message["role"] in RESULT_ROLES:
            message = {"name": name} | message | {"role": "tool"}
        messages.append(message)
    return replace(chat, messages=messages)


def text_apart_from_calls(chat: Conversation) -> Conversation:
    """Give the text that comes with calls a turn of its own."""
    messages = []
    for message in chat.messages:
        if message.get("tool_calls") and message["content"]:
            messages.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": ""}
        messages.append(message)
    return replace(chat, messages=messages)


def one_call_a_turn(chat: Conversation) -> Conversation:
    """Give each of a turn's calls its own turn, followed by its result."""
    messages = []
    for message, *results in with_their_results(chat.messages):
        calls = message.get("tool_calls")
        if not calls:
            messages += [message, *results]
            continue
        by_id: dict[str | None, list[Message]] = {}
        for result in results:
            by_id.setdefault(result.get("tool_call_id"), []).append(result)
        for call in calls:
            messages.append(message | {"tool_calls": [call]})
            messages += by_id.pop(call["id"], ())
            message = {"role": "assistant", "content": ""}
        messages += itertools.chain(*by_id.values())
    return replace(chat, messages=messages)


def calls_in_text(chat: Conversation) -> Conversation:
    """Write past calls into their message's content."""
    messages = []
    for message in chat.messages:
        if "tool_calls" in message:
            message = dict(message)
            functions = [call["function"] for call in message.pop("tool_calls")]
            text = chat.write_calls([(item["name"], item["arguments"]) for item in functions])
            message["content"] = _lines(message["content"], text)
        messages.append(message)
    return replace(chat, messages=messages)


def results_as_user(chat: Conversation) -> Conversation:
    """Make each tool result a message of the user's, in Hermes' tags."""
    messages = []
    for message in chat.messages:
        if message["role"] in RESULT_ROLES:
            text = _lines("<tool_response>", message["content"], "</tool_response>")
            message = {"role": "user", "content": text}
        messages.append(message)
    return replace(chat, messages=messages)


def user_first(chat: Conversation) -> Conversation:
    """Open the chat with an empty turn of the user's, unless the user speaks first."""
    system, rest = _split_system(chat)
    if rest and rest[0]["role"] == "user":
        return chat
    return replace(chat, messages=[*system, {"role": "user", "content": ""}, *rest])


def alternating(chat: Conversation) -> Conversation:
    """Merge neighbours of one role, and leave out past replies that are empty."""

    def plain_role(message: Message) -> str | None:
        is_plain = message["role"] in ("user", "assistant") and "tool_calls" not in message
        return message["role"] if is_plain else None

    *past, last = chat.messages
    kept = [message for message in past if message["content"] or plain_role(message) != "assistant"]
    messages: list[Message] = []
    for role, group in itertools.groupby([*kept, last], plain_role):
        if role:
            messages.append(_merge(list(group)))
        else:
            messages += group
    return replace(chat, messages=messages)


# In the order in which they are applied.
ALL: Sequence[Repair] = (
    names_in_text,
    one_system,
    full_tools,
    tools_in_text,
    late_system_as_user,
    system_as_user,
    named_results,
    text_apart_from_calls,
    one_call_a_turn,
    calls_in_text,
    results_as_user,
    user_first,
    alternating,
)


def apply(chat: Conversation, chosen: Collection[Repair]) -> Conversation:
    for repair in ALL:
        if repair in chosen:
            chat = repair(chat)
    return chat


def with_their_results(messages: Sequence[Message]) -> list[list[Message]]:
    """Group each message with the tool results that follow it."""
    groups: list[list[Message]] = []
    for message in messages:
        if groups and message["role"] in RESULT_ROLES:
            groups[-1].append(message)
        else:
            groups.append([message])
    return groups


def participant_names(messages: Sequence[Message]) -> list[str]:
    """Return each message's name, or "" if it has none or only repeats that of its call."""
    names = []
    for message, called in zip(messages, _called_names(messages), strict=True):
        name = str(message.get("name") or "")
        names.append("" if name == called else name)
    return names


def _called_names(messages: Sequence[Message]) -> list[str]:
    """Return the name of the function whose result each message is, or else ""."""
    by_id: dict[str | None, str] = {}
    names = []
    for message in messages:
        for call in message.get("tool_calls", ()):
            by_id[call["id"]] = call["function"]["name"]
        names.append(by_id.get(message.get("tool_call_id"), ""))
    return names


def _split_system(chat: Conversation) -> tuple[list[Message], list[Message]]:
    """Return the system messages that open a chat, and the rest."""
    system = list(itertools.takewhile(lambda message: message["role"] == "system", chat.messages))
    return system, list(chat.messages[len(system) :])


def _merge(messages: Sequence[Message]) -> Message:
    merged: Message = {}
    for message in messages:
        merged |= message
    return merged | {"content": "\n\n".join(m["content"] for m in messages if m["content"])}


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))
