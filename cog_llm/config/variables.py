"""Finding a variable that was meant for us and would be ignored, such as a misspelt key."""

import difflib
import re
from collections.abc import Collection, Mapping

from ..errors import InvalidConfig, brief
from ..request.options import DEFAULTABLE

PREFIX = "COG_LLM_"

_BESIDE_THE_SETTINGS = (f"{PREFIX}CONFIG", f"{PREFIX}ENGINE_API_KEY")
_OF_COG = ("COG_WEIGHTS", "COG_TRITON_CONFIG")
_OUR_PREFIX = re.compile(r"COG[_-]?(L+M+|LML)[_-]", re.I)
_INTERNAL = re.compile(rf"{PREFIX}(HANDOVER|PYTHON|RUN(_\w+)?|TEST_\w+)")
# Kubernetes sets these for every service whose name starts with cog-llm.
_OF_A_SERVICE = re.compile(r"\w+_(SERVICE_(HOST|PORT)|PORT_\d+_(TCP|UDP|SCTP))(_\w+)?")
_SERVICE_ADDRESS = re.compile(r"(tcp|udp|sctp)://")


def refuse_unknown_variables(environ: Mapping[str, str], settings: Collection[str]) -> None:
    """Refuse a variable that looks like ours and is not. `settings` are the known names."""
    known = [*settings, *_BESIDE_THE_SETTINGS, *_OF_COG]
    for name in sorted(environ.keys() - known):
        if _is_meant_for_us(name) and not _is_someone_elses(name, environ[name]):
            raise InvalidConfig(
                f"The variable {brief(name)} is not a setting. {_advice(name, known)}"
            )


def _letters(name: str) -> str:
    return re.sub(r"[^A-Z0-9]", "", name.upper())


def _is_meant_for_us(name: str) -> bool:
    # Cog's own, such as COG_LOG_LEVEL, are close to ours, so only the prefix may be misspelt.
    if _OUR_PREFIX.match(name):
        return True
    return bool(difflib.get_close_matches(name.upper(), _OF_COG, cutoff=0.9))


def _is_someone_elses(name: str, value: str) -> bool:
    is_service = _OF_A_SERVICE.fullmatch(name) or _SERVICE_ADDRESS.match(value)
    return bool(is_service or _INTERNAL.fullmatch(name))


def _advice(name: str, known: Collection[str]) -> str:
    rest = _letters(_OUR_PREFIX.sub("", name))
    for option in DEFAULTABLE:
        if rest == _letters(option):
            return f"Did you mean {PREFIX}DEFAULTS='{{{option}: ...}}'?"
    by_rest = {_letters(other).removeprefix(_letters(PREFIX)): other for other in known}
    close = difflib.get_close_matches(rest, by_rest, n=1)
    if close:
        return f"Did you mean {by_rest[close[0]]}?"
    return "Unset it, or see `cog-llm serve --help` for the settings."
