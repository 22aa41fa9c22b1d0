"""Checking chat messages, and bringing them to the form that chat templates expect."""

import contextlib
import json
from typing import Any

from ..errors import InvalidMessages, UnsupportedOption, brief, suggest
from .images import image_part
from .limits import MAX_MESSAGES, check_limit, json_size

# A closed list, since some templates build their special tokens from the role.
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


def clean_messages(messages: object) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidMessages(
            'messages must be a list such as [{"role": "user", "content": "Hello"}].', "messages"
        )
    check_limit("messages", len(messages), MAX_MESSAGES, "items")
    return [_clean(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _clean(message: object, where: str) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise InvalidMessages(f"{where} must be an object with a role and content.", "messages")
    role, content = message.get("role"), message.get("content")
    if role not in _ROLES:
        raise InvalidMessages(
            f"{where} has the role {brief(role)}. {suggest(role, _ROLES)}", "messages"
        )
    if content is None and role == "assistant":
        content = ""
    elif isinstance(content, list | tuple):
        content = [_part(part, where) for part in content]
        if all(part["type"] == "text" for part in content):
            content = "\n".join(part["text"] for part in content)
    elif not isinstance(content, str):
        raise InvalidMessages(f"{where} needs text as content, not {brief(content)}.", "messages")
    message = {key: value for key, value in message.items() if value not in (None, [])}
    if "tool_calls" in message:
        calls = message["tool_calls"]
        message["tool_calls"] = [
            _call(c, where) for c in (calls if isinstance(calls, list) else [0])
        ]
    # Open models know OpenAI's "developer" role by its older name.
    return message | {"role": "system" if role == "developer" else role, "content": content}


def _call(call: object, where: str) -> dict[str, Any]:
    """OpenAI sends a call's arguments as JSON text, and templates take them as an object."""
    function = call.get("function") if isinstance(call, dict) else None
    if (
        isinstance(call, dict)
        and isinstance(function, dict)
        and isinstance(function.get("name"), str)
    ):
        arguments = function.get("arguments") or {}
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            json_size("messages", arguments)
            return call | {"function": {"name": function["name"], "arguments": arguments}}
    raise InvalidMessages(
        f"Each of the tool_calls of {where} needs a function with a name and JSON arguments.",
        "messages",
    )


def _part(part: object, where: str) -> dict[str, Any]:
    kind = part.get("type") if isinstance(part, dict) else None
    if isinstance(part, dict) and kind in ("text", "refusal"):
        if isinstance(text := part.get(kind), str):
            return {"type": "text", "text": text}
    elif isinstance(part, dict) and kind == "image_url":
        given = part.get(kind)
        given = given if isinstance(given, dict) else {"url": given}
        image = image_part(given.get("url"))
        if given.get("detail") in ("low", "high"):
            image[kind]["detail"] = given["detail"]
        return image
    elif isinstance(kind, str):
        raise UnsupportedOption(
            f"{where} has a {brief(kind)} part. Send text and image_url parts only.", "messages"
        )
    raise InvalidMessages(
        f'Each part of {where} must look like {{"type": "text", "text": "..."}}.', "messages"
    )
