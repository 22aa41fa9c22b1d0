"""Puts reasoning in the opaque field that a client sends back. It is encoded, and not secret."""

import base64
import contextlib

from ...system.log import warn_once

_PREFIX = "cog-llm:"


def sealed(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode(errors="replace")).decode()


def unsealed(seal: object) -> str:
    if isinstance(seal, str) and seal.startswith(_PREFIX):
        with contextlib.suppress(ValueError):
            return base64.b64decode(seal.removeprefix(_PREFIX), validate=True).decode()
    if seal:  # a chat may have begun with another provider, and must be able to go on
        warn_once("Past reasoning that another server encrypted is left out of the prompt.")
    return ""
