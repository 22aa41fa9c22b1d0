"""The key that an engine's server takes.

Loopback keeps out other machines, but not this one's other users, nor a page in its browser.
"""

import os
import re
import secrets

from ..config import Settings
from ..errors import InvalidConfig

KEY_VARIABLE = "COG_LLM_ENGINE_API_KEY"
_OWN_KEY = secrets.token_hex(24)  # one for all, since an engine may adopt another's server


def engine_key(settings: Settings) -> str | None:
    """Return the user's key for a server at `engine_url`, and a random one for a server of ours."""
    return read_key(KEY_VARIABLE) if settings.engine_url else _OWN_KEY


def read_key(variable: str) -> str | None:
    """Return the key in an environment variable, if it has one."""
    key = os.environ.get(variable, "").strip()
    # An HTTP library would quote the whole header in its complaint.
    if not re.fullmatch(r"[!-~]*", key):
        raise InvalidConfig(f"{variable} has a space or a non-ASCII character. Fix it.")
    return key or None
