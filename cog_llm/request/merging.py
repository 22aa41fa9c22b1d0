"""Merging one row's inputs with those that all rows of a batch or a pipeline share."""

from collections.abc import Iterable, Mapping
from typing import Any

from .options import ALIASES, GRAMMARS

_OWN_NAMES = {alias: name for alias, (name, _) in ALIASES.items() if name}


def _with_aliases(*names: str) -> set[str]:
    return {*names, *(alias for alias, name in _OWN_NAMES.items() if name in names)}


_GRAMMAR_NAMES = _with_aliases(*GRAMMARS) | {"structured_outputs"}
# A row's value under one name of a group replaces the shared values under all of them.
_GROUPS = [
    {"stop", "stop_sequences"},
    _with_aliases("max_tokens") | {"max_completion_tokens", "max_gen_toks"},  # in HTTP bodies
    _with_aliases("min_tokens"),
]


def merged(shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Return the row's inputs over the shared ones, whichever alias either of them uses."""
    replaced = {name for group in _GROUPS if own.keys() & group for name in group}
    if "messages" in own:
        replaced.add("prompt_template")
    if "temperature" in own:
        replaced.add("do_sample")
    kept = without_rival_grammar(shared, own)
    return {name: value for name, value in kept.items() if name not in replaced} | dict(own)


def without_rival_grammar(shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Return the shared inputs, without their grammar if the row has one of its own.

    An empty value asks for no grammar, and so leaves the shared one in place.
    """
    if shared.keys().isdisjoint(_GRAMMAR_NAMES):
        return dict(shared)
    values = [own.get(name) for name in _GRAMMAR_NAMES - {"structured_outputs"}]
    inner = own.get("structured_outputs")
    if isinstance(inner, dict):
        values += inner.values()
    wanted = own.get("response_format")
    if isinstance(wanted, dict):
        values.append(wanted.get("type") != "text")
    if all(value in (None, False, "") for value in values):
        return dict(shared)
    return {name: value for name, value in shared.items() if name not in _GRAMMAR_NAMES}


def is_only_shared(option: str | None, shared: Iterable[str], own: Iterable[str]) -> bool:
    """Say whether an option comes from the shared inputs, and not from the row's."""
    return option in _options_set_by(shared) - _options_set_by(own)


def _options_set_by(names: Iterable[str]) -> set[str]:
    found = {_OWN_NAMES.get(name, name) for name in names}
    return found | set(GRAMMARS) if "structured_outputs" in found else found
