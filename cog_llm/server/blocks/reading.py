"""Checks the parts of a request's blocks, and brings them to the form of a chat."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from ...errors import InvalidMessages, UnsupportedOption, brief
from ...limits import is_small, json_size
from ...request.options import FrontEnd, offered_in
from ...system.tasks import in_turn
from ..bodies import Object

T = TypeVar("T")

# A chat's options, less those that each of these dialects has its own form for.
CHAT_OPTIONS = frozenset(offered_in(FrontEnd.CHAT)) - {
    *("tools", "tool_choice", "reasoning_effort"),
    *("add_generation_prompt", "continue_final_message"),
}
_FEW_BYTES = 1 << 16
_KINDS: dict[type, str] = {str: "text", dict: "an object", list: "a list"}


async def in_thread_if_big(
    values: Iterable[object], work: Callable[[], T], also_bytes: int = 0
) -> T:
    """Do work on these values, and on so much JSON, off the event loop unless it is little."""
    return work() if also_bytes <= _FEW_BYTES and is_small(values) else await in_turn(work)


def needed(block: Object, key: str, kind: type[T], where: str) -> T:
    """Return a field that a block must have."""
    value = block.get(key)
    if not isinstance(value, kind):
        raise InvalidMessages(f"{where} needs {_KINDS[kind]} as {key}, not {brief(value)}.", where)
    return value


def blocks_in(content: object, where: str, plain: str) -> Iterator[tuple[Any, Object, str]]:
    """Yield each block with its type and its place. Text alone is one block of the type `plain`."""
    if isinstance(content, str):
        content = [{"type": plain, "text": content}]
    if not isinstance(content, list):
        raise InvalidMessages(f"{where} must be text or a list, not {brief(content)}.", where)
    for index, block in enumerate(content):
        place = f"{where}[{index}]"
        if not isinstance(block, dict):
            raise InvalidMessages(f"{place} must be an object, not {brief(block)}.", place)
        yield needed(block, "type", str, place), block, place


def refused_type(kind: object, where: str, taken: str) -> UnsupportedOption:
    return UnsupportedOption(
        f"{where} has the type {brief(kind)}, which this server cannot honour. It takes {taken}.",
        where,
    )


def text_part(text: str) -> Object:
    return {"type": "text", "text": text}


def add_reasoning(turn: Object, reasoning: str) -> None:
    """Keep a block of reasoning with its turn's others, until `join_reasoning`."""
    if reasoning:
        turn.setdefault("reasoning_content", []).append(reasoning)


def join_reasoning(messages: Iterable[Object]) -> None:
    for turn in messages:
        if "reasoning_content" in turn:
            turn["reasoning_content"] = "\n\n".join(turn["reasoning_content"]).lstrip("\n")


def add_call(turn: Object, call_id: str, name: str, arguments: object) -> None:
    function = {"name": name, "arguments": arguments}
    turn.setdefault("tool_calls", []).append({"id": call_id, "function": function})


def function_tool(
    name: str, description: str | None, parameters: Object | None, strict: bool, **notes: object
) -> Object:
    """Return a chat's tool. Templates have no place for `notes`, so they join its description."""
    for label, note in notes.items():
        if note:
            json_size("tools", note)
            written = json.dumps(note, ensure_ascii=False)
            description = f"{description or ''}\n{label}: {written}".lstrip("\n")
    fields = {"name": name, "description": description, "parameters": parameters}
    function: Object = {key: value for key, value in fields.items() if value is not None}
    if strict:
        function["strict"] = True
    return {"type": "function", "function": function}
