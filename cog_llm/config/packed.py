"""The settings that describe a model, and so travel with its weights in a tarball."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import brief
from .settings import SETTINGS, Settings

PACKED_SETTINGS = (
    "chat_template",
    "response_template",
    "prompt_template",
    "stop_sequences",
    "add_bos",
    "end_ids",
    "pad_id",
)
CHAT_TEMPLATE_FILE = "cog-llm.jinja"
_UNSET = Settings()


def _is_set(settings: Settings, name: str) -> bool:
    return bool(getattr(settings, name) != getattr(_UNSET, name))


def settings_to_pack(settings: Settings) -> dict[str, Any]:
    """Return the settings for a tarball, as JSON. The chat template is a file of its own."""
    found = {name: getattr(settings, name) for name in PACKED_SETTINGS if _is_set(settings, name)}
    if "chat_template" in found:
        found["chat_template"] = CHAT_TEMPLATE_FILE
    return found


def read_packed_settings(content: object, folder: Path) -> dict[str, Any]:
    """Parse a tarball's settings. They may be a stranger's, so none can name an outside file."""
    if not isinstance(content, dict):
        raise ValueError("its settings are not an object")
    found = {}
    for name, given in content.items():
        if name not in PACKED_SETTINGS:
            raise ValueError(f"weights cannot set {brief(name)}")
        if (name, given) == ("chat_template", CHAT_TEMPLATE_FILE):
            found[name] = folder / CHAT_TEMPLATE_FILE
            continue
        found[name] = SETTINGS[name].read(given)
        if isinstance(found[name], Path):
            raise ValueError(f"weights cannot name a file as {name}")
    return found


def with_packed(settings: Settings, packed: Mapping[str, Any]) -> Settings:
    """Return the settings over those that the weights bring."""
    brought = {name: value for name, value in packed.items() if not _is_set(settings, name)}
    return replace(settings, **brought) if brought else settings
