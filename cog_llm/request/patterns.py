"""A caller's regular expression or choices, rewritten in the syntax that all grammars read alike.

Engines differ on `.`, `\\s` and escapes, and XGrammar skips an anchor with only a warning. So
Python parses the pattern, and it is written out again as characters, sets, groups and counts.
https://github.com/mlc-ai/xgrammar/blob/main/cpp/regex_converter.cc
"""

import re
import sys
from collections.abc import Iterable, Sequence
from re import _parser  # type: ignore[attr-defined]  # `re` has no public way to its syntax tree
from typing import Any

from ..errors import InvalidSchema
from .limits import MAX_SCHEMA_BYTES, check_limit

Ranges = list[tuple[int, int]]  # of code points, with both ends

_SURROGATES = (0xD800, 0xDFFF)
_CATEGORIES = {
    "DIGIT": [(48, 57)],
    "WORD": [(48, 57), (65, 90), (95, 95), (97, 122)],
    "SPACE": [(9, 13), (32, 32)],
}
_CANNOT = {
    "AT": "\\b, or ^ or $ away from its ends",
    "ASSERT": "look-ahead or look-behind",
    "ASSERT_NOT": "look-ahead or look-behind",
    "GROUPREF": "a back-reference",
    "GROUPREF_EXISTS": "a conditional group",
    "FAILURE": "a part that matches nothing",
}


def plain_regex(pattern: str) -> str:
    try:
        tree = _parser.parse(pattern)
        plain = _sequence(tree, tree.state.flags, at_start=True, at_end=True)
    except (re.error, OverflowError, ValueError) as error:
        raise InvalidSchema(f"regex is invalid: {str(error)[:200]}.", "regex") from None
    except RecursionError:
        raise _refused("groups that are nested so deep") from None
    if not plain:
        raise InvalidSchema("regex matches only an empty reply. Change it.", "regex")
    check_limit("regex", len(plain.encode()), MAX_SCHEMA_BYTES, "bytes once it is spelt out")
    return plain


def choices_regex(choices: Sequence[str]) -> str:
    return "|".join("".join(_character(ord(char)) for char in text) for text in choices)


def _sequence(nodes: Sequence[Any], flags: int, *, at_start: bool, at_end: bool) -> str:
    if flags & re.IGNORECASE:
        raise _refused("the flag i", "Write both cases, as in [Yy]es")
    last = len(nodes) - 1
    return "".join(
        _node(kind.name, value, flags, at_start=at_start and not n, at_end=at_end and n == last)
        for n, (kind, value) in enumerate(nodes)
    )


def _node(kind: str, value: Any, flags: int, *, at_start: bool, at_end: bool) -> str:
    match kind:
        case "LITERAL":
            return _set([(value, value)])
        case "NOT_LITERAL":
            return _set(_complement([(value, value)]))
        case "ANY":
            return _set(_complement([] if flags & re.DOTALL else [(10, 10)]))
        case "IN":
            ranges = [part for item, detail in value for part in _ranges(item.name, detail)]
            return _set(_complement(ranges) if value[0][0].name == "NEGATE" else ranges)
        case "SUBPATTERN":
            _, added, removed, inner = value
            return _sequence(inner, (flags | added) & ~removed, at_start=at_start, at_end=at_end)
        case "BRANCH":
            ways = [_sequence(way, flags, at_start=at_start, at_end=at_end) for way in value[1]]
            return f"({'|'.join(filter(None, ways))}){'' if all(ways) else '?'}" * any(ways)
        case "MAX_REPEAT" | "MIN_REPEAT":  # the same, since the whole reply must match
            low, high, inner = value
            part = _sequence(inner, flags, at_start=False, at_end=False)
            count = f"{{{low},{'' if high == _parser.MAXREPEAT else high}}}"
            return f"({part}){count}" if part and high else ""
        case "AT" if (at_start and "BEGINNING" in value.name) or (at_end and "END" in value.name):
            return ""
    raise _refused(_CANNOT.get(kind, "an atomic group or a possessive count"))


def _ranges(kind: str, value: Any) -> Ranges:
    if kind == "CATEGORY":
        ranges = _CATEGORIES[value.name.rpartition("_")[2]]
        return _complement(ranges) if "_NOT_" in value.name else ranges
    return [] if kind == "NEGATE" else [value if kind == "RANGE" else (value, value)]


def _complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (sys.maxunicode + 1, 0)]:
        gaps += [(start, low - 1)] if start < low else []
        start = max(start, high + 1)
    return gaps


def _set(ranges: Ranges) -> str:
    ranges = _complement([*_complement(ranges), _SURROGATES])  # no text has those
    if not ranges:
        raise _refused(_CANNOT["FAILURE"])
    spans = ["-".join(map(_character, dict.fromkeys(span))) for span in ranges]
    return spans[0] if ranges[0][0] == ranges[-1][1] else f"[{''.join(spans)}]"


def _character(code: int) -> str:
    return chr(code) if code > 0x7F or chr(code).isalnum() else f"\\u{code:04x}"


def _refused(what: str, advice: str = "Remove that") -> InvalidSchema:
    return InvalidSchema(f"A grammar cannot enforce a regex with {what}. {advice}.", "regex")
