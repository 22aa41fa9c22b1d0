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
from .probes import RESULT_ROLES, Message
from .shield import ReasoningTags, split_reasoning


@dataclass(frozen=True, slots=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Message]
    may_call: bool
    format: CallFormat
    trusted: Callable[[str], str]
    reasoning_tags: ReasoningTags

    def written(self, calls: Sequence[tuple[str, Any]]) -> str:
        return "".join(self.trusted(markup) + text for markup, text in self.format.written(calls))

    def having(self, messages: Sequence[Message]) -> "Chat":
        return replace(self, messages=messages)


Repair = Callable[[Chat], Chat]


def _joined(messages: Sequence[Message]) -> Message:
    merged: Message = {}
    for message in messages:
        merged |= message
    return merged | {"content": "\n\n".join(m["content"] for m in messages if m["content"])}


def _system_count(chat: Chat) -> int:
    return sum(1 for _ in itertools.takewhile(lambda m: m["role"] == "system", chat.messages))


def stated_names(messages: Sequence[Message]) -> list[str]:
    """Return each message's name, unless it has none or only repeats that of its call."""
    called: dict[str | None, str] = {}
    names = []
    for message in messages:
        called |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        name = str(message.get("name") or "")
        names.append("" if name == called.get(message.get("tool_call_id")) else name)
    return names


def names_in_text(chat: Chat) -> Chat:
    """Begin a participant's text with their name, after any thought."""

    def named(message: Message, name: str) -> Message:
        thought, text = split_reasoning(message, chat.reasoning_tags)
        return message | {"content": f"{thought}{name}: {text}" if text else f"{thought}{name}:"}

    pairs = zip(chat.messages, stated_names(chat.messages), strict=True)
    return chat.having([named(message, name) if name else message for message, name in pairs])


def one_system(chat: Chat) -> Chat:
    count = _system_count(chat)
    return chat.having([_joined(chat.messages[:count]), *chat.messages[count:]]) if count else chat


def full_tools(chat: Chat) -> Chat:
    """Give each tool the fields that are optional to OpenAI."""

    def described(item: Any) -> Any:
        return item | {"description": item.get("description") or ""} if type(item) is dict else item

    def filled(function: Message) -> Message:
        schema = {"type": "object", "required": []} | (function.get("parameters") or {})
        listed = schema.get("properties", {})
        if isinstance(listed, dict):
            schema["properties"] = {key: described(item) for key, item in listed.items()}
        return dict(described(function), parameters=schema)

    return replace(chat, tools=[t | {"function": filled(t["function"])} for t in chat.tools])


def tools_in_text(chat: Chat) -> Chat:
    if not (chat.tools and chat.may_call):
        return replace(chat, tools=())
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in chat.tools)
    example = f'{OPEN}{{"name": <its name>, "arguments": <an object>}}{CLOSE}'
    if chat.format != HERMES:
        example = chat.written([("function_name", {"argument_name": "value"})])
    text = f"You can call these functions:\n{listing}\n\nTo call one, reply with {example}"
    count = min(_system_count(chat), 1)
    system = _joined([*chat.messages[:count], {"role": "system", "content": text}])
    return replace(chat, messages=[system, *chat.messages[count:]], tools=())


def late_system_as_user(chat: Chat) -> Chat:
    count = _system_count(chat)
    rest = [m | {"role": "user"} if m["role"] == "system" else m for m in chat.messages[count:]]
    return chat.having([*chat.messages[:count], *rest])


def system_as_user(chat: Chat) -> Chat:
    count = _system_count(chat)
    if not count:
        return chat
    count += [message["role"] for message in chat.messages[count : count + 1]] == ["user"]
    return chat.having([_joined(chat.messages[:count]) | {"role": "user"}, *chat.messages[count:]])


def named_results(chat: Chat) -> Chat:
    """Results in the role `tool`, each with the name of its function."""
    names: dict[str | None, str] = {}
    messages = []
    for message in chat.messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] in RESULT_ROLES:
            name = names.get(message.get("tool_call_id"), "")
            message = {"name": name} | message | {"role": "tool"}
        messages.append(message)
    return chat.having(messages)


def text_apart_from_calls(chat: Chat) -> Chat:
    messages = []
    for message in chat.messages:
        if message.get("tool_calls") and message["content"]:
            messages.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": ""}
        messages.append(message)
    return chat.having(messages)


def one_call_a_turn(chat: Chat) -> Chat:
    messages = []
    for first, *results in steps(chat.messages):
        calls = first.get("tool_calls", ())
        waiting: dict[str | None, list[Message]] = {}
        for result in results:
            waiting.setdefault(result.get("tool_call_id"), []).append(result)
        for call in calls:
            messages += [first | {"tool_calls": [call]}, *waiting.pop(call["id"], ())]
            first = {"role": "assistant", "content": ""}
        messages += itertools.chain(*waiting.values()) if calls else [first, *results]
    return chat.having(messages)


def calls_in_text(chat: Chat) -> Chat:
    def rewritten(message: Message) -> Message:
        functions = [call["function"] for call in message["tool_calls"]]
        text = chat.written([(f["name"], f["arguments"]) for f in functions])
        kept = {key: value for key, value in message.items() if key != "tool_calls"}
        return kept | {"content": "\n".join(filter(None, [message["content"], text]))}

    return chat.having([rewritten(m) if "tool_calls" in m else m for m in chat.messages])


def results_as_user(chat: Chat) -> Chat:
    def rewritten(result: Message) -> Message:
        lines = ["<tool_response>", result["content"], "</tool_response>"]
        return {"role": "user", "content": "\n".join(filter(None, lines))}

    return chat.having([rewritten(m) if m["role"] in RESULT_ROLES else m for m in chat.messages])


def user_first(chat: Chat) -> Chat:
    count = _system_count(chat)
    if [message["role"] for message in chat.messages[count : count + 1]] == ["user"]:
        return chat
    blank = {"role": "user", "content": ""}
    return chat.having([*chat.messages[:count], blank, *chat.messages[count:]])


def alternating(chat: Chat) -> Chat:
    """Join neighbours of one role, and leave out past replies that are empty."""

    def is_plain(message: Message) -> bool:
        return message["role"] in ("user", "assistant") and "tool_calls" not in message

    *past, last = chat.messages
    kept = [m for m in past if m["content"] or m["role"] != "assistant" or not is_plain(m)]
    messages: list[Message] = []
    for role, group in itertools.groupby([*kept, last], lambda m: is_plain(m) and m["role"]):
        run = list(group)
        messages += [_joined(run)] if role else run
    return chat.having(messages)


def steps(messages: Sequence[Message]) -> list[list[Message]]:
    """Each message, with the results that follow it."""
    found: list[list[Message]] = []
    for message in messages:
        if found and message["role"] in RESULT_ROLES:
            found[-1].append(message)
        else:
            found.append([message])
    return found


# In the order in which they are made.
REPAIRS: Sequence[Repair] = (
    names_in_text,
    *(one_system, full_tools, tools_in_text, late_system_as_user, system_as_user, named_results),
    *(text_apart_from_calls, one_call_a_turn, calls_in_text, results_as_user),
    *(user_first, alternating),
)


def repaired(chat: Chat, chosen: Collection[Repair]) -> Chat:
    for repair in REPAIRS:
        chat = repair(chat) if repair in chosen else chat
    return chat
