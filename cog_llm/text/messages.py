"""Checking chat messages, and bringing them to the form that chat templates expect."""

from typing import Any

from ..errors import InvalidMessages, UnsupportedOption, brief, suggest
from ..limits import MAX_MESSAGES, check_limit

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
        content = "\n".join(_part_text(part, where) for part in content)
    elif not isinstance(content, str):
        raise InvalidMessages(f"{where} needs text as content, not {brief(content)}.", "messages")
    # Open models know OpenAI's "developer" role by its older name.
    return message | {"role": "system" if role == "developer" else role, "content": content}


def _part_text(part: object, where: str) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if isinstance(part, dict) and kind in ("text", "refusal"):
        if isinstance(text := part.get(kind), str):
            return text
    elif isinstance(kind, str):
        raise UnsupportedOption(
            f"{where} has a {brief(kind)} part, but this engine takes only text.", "messages"
        )
    raise InvalidMessages(
        f'Each part of {where} must look like {{"type": "text", "text": "..."}}.', "messages"
    )
