"""One row's inputs over those that all rows share."""

from collections.abc import Iterable, Mapping
from typing import Any

from .options import ALIASES, GRAMMARS

_OWN_NAMES = {other: name for other, (name, _) in ALIASES.items() if name}


def _with_spellings(*names: str) -> set[str]:
    return {*names, *(other for other, name in _OWN_NAMES.items() if name in names)}


_GRAMMAR_NAMES = _with_spellings(*GRAMMARS) | {"structured_outputs"}
_GROUPS = [
    {"stop", "stop_sequences"},
    _with_spellings("max_tokens") | {"max_completion_tokens", "max_gen_toks"},  # in HTTP bodies
    _with_spellings("min_tokens"),
]


def merged(shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A row's own stop, say, replaces every shared one, however either is spelt."""
    replaced = {name for group in _GROUPS if own.keys() & group for name in group}
    replaced |= {"prompt_template"} if "messages" in own else set()
    replaced |= {"do_sample"} if "temperature" in own else set()
    kept = without_rival_grammar(shared, own)
    return {name: value for name, value in kept.items() if name not in replaced} | dict(own)


def without_rival_grammar(shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """An empty value asks for no grammar, and so leaves the shared one in place."""
    if shared.keys().isdisjoint(_GRAMMAR_NAMES):
        return dict(shared)
    values = [own.get(name) for name in _GRAMMAR_NAMES - {"structured_outputs"}]
    inner = own.get("structured_outputs")
    if isinstance(inner, dict):
        values += inner.values()
    wanted = own.get("response_format")
    if isinstance(wanted, dict):
        values.append(wanted.get("type") != "text")
    has_own = any(value not in (None, False, "") for value in values)
    return {k: value for k, value in shared.items() if not (has_own and k in _GRAMMAR_NAMES)}


def is_only_shared(option: str | None, shared: Iterable[str], own: Iterable[str]) -> bool:
    """Whether the option that an error names comes from the shared inputs, and not the row's."""
    return option in _options_set_by(shared) - _options_set_by(own)


def _options_set_by(names: Iterable[str]) -> set[str]:
    found = {_OWN_NAMES.get(name, name) for name in names}
    return found | set(GRAMMARS) if "structured_outputs" in found else found
