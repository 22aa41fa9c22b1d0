"""A caller's regular expression or choices, rewritten in the syntax that all grammars read alike.

Engines differ on `.`, `\\s` and escapes, and XGrammar skips an anchor with only a warning. So
Python parses the pattern, and it is written out again as characters, sets, groups and counts.
https://github.com/mlc-ai/xgrammar/blob/main/cpp/regex_converter.cc
"""

import re
import sys
import warnings
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from re import _parser  # type: ignore[attr-defined]  # `re` has no public way to its syntax tree
from typing import Any

import regex

from ..errors import InvalidSchema, brief
from ..limits import MAX_SCHEMA_BYTES, check_limit

Ranges = list[tuple[int, int]]  # of code points, with both ends

MAXREPEAT: int = _parser.MAXREPEAT
SURROGATES = (0xD800, 0xDFFF)
UNQUOTABLE = [(0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)]  # a JSON string has these only as escapes
# With a count above this, XGrammar tries its whole vocabulary at every step.
MAX_COUNT = 128

_ESCAPE = re.compile(r"\\u([0-9a-f]{4})")
_PIECES = re.compile(r"\\[pP]\{[^}]*\}|\\.|\(\?<(?=\w+>)|\[\^?\]?|\]", re.S)
_CANNOT_BE_JOINED = re.compile(r"\\[1-9k]|\(\?[^:=!]")  # back-references, flags and named groups
_MAX_PROPERTIES = 32
_MAX_UNROLLED = 1 << 18
_IN_JSON = 1 << 16  # a flag of our own: leave out what a grammar cannot enforce
_CATEGORIES = {
    "DIGIT": [(48, 57)],
    "WORD": [(48, 57), (65, 90), (95, 95), (97, 122)],
    "SPACE": [(9, 13), (32, 32)],
}
_UNSUPPORTED = {
    "AT": "\\b, or ^ or $ away from its ends",
    "ASSERT": "look-ahead or look-behind",
    "ASSERT_NOT": "look-ahead or look-behind",
    "GROUPREF": "a back-reference",
    "GROUPREF_EXISTS": "a conditional group",
    "FAILURE": "a part that matches nothing",
}


def parse(pattern: str) -> Any:
    """Return a pattern's syntax tree. It may have JavaScript's named groups, and `\\p{...}`."""
    in_set = False

    def translate(found: re.Match[str]) -> str:
        nonlocal in_set
        piece = found[0]
        if piece[:3] in ("\\p{", "\\P{"):
            return _property(piece) if in_set else f"[{_property(piece)}]"
        if piece == "(?<":
            return piece if in_set else "(?P<"
        if not piece.startswith("\\"):
            in_set = piece != "]" and not (in_set and piece.endswith("]"))
        return piece

    if pattern.lower().count("\\p{") > _MAX_PROPERTIES:
        raise OverflowError("it has too many Unicode properties")
    with warnings.catch_warnings(action="ignore"):
        return _parser.parse(_PIECES.sub(translate, pattern))


@lru_cache(maxsize=_MAX_PROPERTIES)
def _property(escape: str) -> str:
    """Write the characters of a Unicode property as the inside of a set."""
    try:
        find = regex.compile(f"{escape}+").finditer
    except regex.error:
        raise ValueError(f"{escape} is not a Unicode property") from None
    every = array("I", range(sys.maxunicode + 1)).tobytes().decode("utf-32", "surrogatepass")
    runs = find(every, concurrent=True)
    return "".join(f"\\U{run.start():08x}-\\U{run.end() - 1:08x}" for run in runs)


def all_of(patterns: Sequence[str]) -> str:
    """Join patterns into one for the texts in which each is found, or else return the first."""
    if len(set(patterns)) == 1 or any(map(_CANNOT_BE_JOINED.search, patterns)):
        return patterns[0]
    from_start = []
    for pattern in patterns:
        is_anchored = re.match(r"\^[^|]*$", pattern)
        from_start.append(f"(?:{pattern})" if is_anchored else rf"[\s\S]*(?:{pattern})")
    lookaheads = "".join(f"(?={pattern})" for pattern in from_start[1:])
    return f"^{lookaheads}{from_start[0]}"


def plain_regex(pattern: str) -> str:
    """Rewrite a caller's regex in the plainest syntax, or refuse it if no grammar can say it."""
    try:
        tree = parse(pattern)
        plain = _sequence(tree, tree.state.flags, at_start=True, at_end=True)
    except (re.error, OverflowError, ValueError) as error:
        raise InvalidSchema(f"regex is invalid: {str(error)[:200]}.", "regex") from None
    except RecursionError:
        raise _refused("groups that are nested so deep") from None
    if not plain:
        raise InvalidSchema("regex matches only an empty reply. Change it.", "regex")
    if _unrolled_length(tree) > _MAX_UNROLLED:
        raise _refused("counts that are so large", "Lower them")
    check_limit("regex", len(plain.encode()), MAX_SCHEMA_BYTES, "bytes once it is spelt out")
    return plain


def check_pattern(pattern: str) -> None:
    """Refuse a schema's pattern if no reply could be checked against it."""
    try:
        if _unrolled_length(parse(re.sub(r"\\[pP](\{[^}]*\}|\w)", "x", pattern))) > _MAX_UNROLLED:
            raise OverflowError("its counts are too large")
        regex.compile(pattern, cache_pattern=False)
    except (re.error, regex.error, OverflowError, ValueError, RecursionError) as error:
        raise InvalidSchema(
            f"The pattern {brief(pattern)} cannot be used: {str(error)[:200]}.", "json_schema"
        ) from None


def _unrolled_length(nodes: Any) -> int:
    """Return a tree's length with its least counts written out, as `regex` compiles it."""
    if not isinstance(nodes, _parser.SubPattern | list | tuple):
        return 0
    if isinstance(nodes, tuple) and getattr(nodes[0], "name", "").endswith("_REPEAT"):
        low, _, inner = nodes[1]
        return int(max(low, 1) * max(_unrolled_length(inner), 1))
    return sum(map(_unrolled_length, nodes)) or 1


def open_ends(tree: Any, *, anywhere: bool = False) -> tuple[bool, bool]:
    """Say whether other text may come before a schema's pattern, and after it.

    With no anchor at all, its author nearly always means the whole text, unless `anywhere`.
    """

    def is_anchored(nodes: Any, end: int) -> bool:
        if not len(nodes):
            return False
        kind = nodes[end][0].name
        value = nodes[end][1]
        if kind == "BRANCH":
            return any(is_anchored(branch, end) for branch in value[1])
        if kind == "SUBPATTERN":
            return is_anchored(value[3], end)
        return kind == "AT" and ("END" if end else "BEGINNING") in value.name

    before = not is_anchored(tree, 0)
    after = not is_anchored(tree, -1)
    is_whole = before and after and len(tree) > 0 and not anywhere
    return (False, False) if is_whole else (before, after)


def string_pattern(pattern: str) -> str | None:
    """Rewrite a schema's pattern for XGrammar, which matches it to all of a string's JSON."""
    try:
        tree = parse(pattern)
        plain = _sequence(tree, tree.state.flags | _IN_JSON, at_start=True, at_end=True)
    except (re.error, InvalidSchema, RecursionError, OverflowError, ValueError):
        return None
    any_text = _set([(0, sys.maxunicode)], _IN_JSON) + "*"
    before, after = (any_text if is_open else "" for is_open in open_ends(tree))
    return f"^{before}{plain}{after}$" if plain else None


def choices_regex(choices: Sequence[str]) -> str:
    """Write a regex for these exact texts."""
    return "|".join("".join(_character(ord(char)) for char in text) for text in choices)


def regex_choices(pattern: str) -> list[str] | None:
    """Undo `choices_regex`, or return None if the pattern is not of its form."""
    if not pattern or re.search(r"[^0-9A-Za-z|\x80-\U0010ffff]", _ESCAPE.sub("", pattern)):
        return None
    return [_ESCAPE.sub(lambda code: chr(int(code[1], 16)), text) for text in pattern.split("|")]


def _sequence(nodes: Sequence[Any], flags: int, *, at_start: bool, at_end: bool) -> str:
    """Write nodes in the plain syntax. An anchor may stand only at the pattern's start or end."""
    if flags & re.IGNORECASE:
        raise _refused("the flag i", "Write both cases, as in [Yy]es")
    last = len(nodes) - 1
    return "".join(
        _node(kind.name, value, flags, at_start=at_start and not n, at_end=at_end and n == last)
        for n, (kind, value) in enumerate(nodes)
    )


def characters(kind: str, value: Any, flags: int) -> Ranges | None:
    """Return the characters of a node that matches one, or None for any other node."""
    match kind:
        case "LITERAL":
            return [(value, value)]
        case "NOT_LITERAL":
            return complement([(value, value)])
        case "ANY":
            return complement([] if flags & re.DOTALL else [(10, 10)])
        case "IN":
            ranges = [part for item, detail in value for part in _ranges(item.name, detail)]
            return complement(ranges) if value[0][0].name == "NEGATE" else ranges
    return None


def _node(kind: str, value: Any, flags: int, *, at_start: bool, at_end: bool) -> str:
    ranges = characters(kind, value, flags)
    if ranges is not None:
        return _set(ranges, flags)
    match kind:
        case "SUBPATTERN":
            _, added, removed, inner = value
            return _sequence(inner, (flags | added) & ~removed, at_start=at_start, at_end=at_end)
        case "BRANCH":
            branches = [_sequence(b, flags, at_start=at_start, at_end=at_end) for b in value[1]]
            if not any(branches):
                return ""
            group = "(" + "|".join(filter(None, branches)) + ")"
            return group if all(branches) else group + "?"
        case "MAX_REPEAT" | "MIN_REPEAT":  # the same, since the whole reply must match
            low, high, inner = value
            part = _sequence(inner, flags, at_start=False, at_end=False)
            if flags & _IN_JSON and high > MAX_COUNT:
                low = min(low, MAX_COUNT)
                high = MAXREPEAT
            count = f"{{{low},}}" if high == MAXREPEAT else f"{{{low},{high}}}"
            return f"({part}){count}" if part and high else ""
        case "AT" if (at_start and "BEGINNING" in value.name) or (at_end and "END" in value.name):
            return ""
        case "AT" | "ASSERT" | "ASSERT_NOT" if flags & _IN_JSON:
            return ""
    raise _refused(_UNSUPPORTED.get(kind, "an atomic group or a possessive count"))


def _ranges(kind: str, value: Any) -> Ranges:
    """Return the characters of one item of a set."""
    if kind == "CATEGORY":
        ranges = _CATEGORIES[value.name.rpartition("_")[2]]
        return complement(ranges) if "_NOT_" in value.name else ranges
    if kind == "NEGATE":
        return []
    return [value] if kind == "RANGE" else [(value, value)]


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Return all the other characters, as sorted ranges."""
    gaps = []
    start = 0
    for low, high in [*sorted(ranges), (sys.maxunicode + 1, 0)]:
        if start < low:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return gaps


def without(ranges: Ranges, others: Ranges) -> Ranges:
    return complement([*complement(ranges), *others])


def spell_ranges(ranges: Ranges, spell: Callable[[int], str]) -> str:
    """Write the inside of a set, with `spell` for each character."""
    return "".join(spell(a) if a == b else f"{spell(a)}-{spell(b)}" for a, b in ranges)


def _set(ranges: Ranges, flags: int) -> str:
    ranges = without(ranges, [SURROGATES, *UNQUOTABLE] if flags & _IN_JSON else [SURROGATES])
    if not ranges:
        raise _refused(_UNSUPPORTED["FAILURE"])
    inside = spell_ranges(ranges, _character)
    is_one_character = ranges[0][0] == ranges[-1][1]
    return inside if is_one_character else f"[{inside}]"


def _character(code: int) -> str:
    return chr(code) if code > 0x7F or chr(code).isalnum() else f"\\u{code:04x}"


def _refused(what: str, advice: str = "Remove that") -> InvalidSchema:
    return InvalidSchema(f"A grammar cannot enforce a regex with {what}. {advice}.", "regex")
