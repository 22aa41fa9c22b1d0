"""Working out a format from how a chat template renders a probe.

A template's rendering of a past reply shows how its model writes one.
"""

import contextlib
import json
import re
from dataclasses import replace
from typing import Any

from ..chat_template.probes import ANSWER, ARGUMENTS, CALL_IDS, REASONING, TOOL_NAMES
from ..reasoning import ReasoningFormat
from ..tool_parser.cursor import Cursor, ParseError, complete
from ..tool_parser.format import ATOM, WORD, CallFormat, Tags
from ..tool_parser.values import ValueReader

NAME = "learnt"
_VARIES_BY_CALL = re.compile("|".join([*CALL_IDS, *TOOL_NAMES, r'(?<=["=:])\d+\b']))


def common_start(first: str, second: str) -> tuple[int, int]:
    """Return where, in each text, the atoms end that both begin with."""
    ends = (0, 0)
    for one, other in zip(ATOM.finditer(first), ATOM.finditer(second), strict=False):
        if one[0] != other[0]:
            break
        ends = (one.end(), other.end())
    return ends


def without_common_end(text: str, other: str) -> str:
    """Return the text less the atoms that the other one ends with too."""
    end = len(text)
    others = ATOM.findall(other)
    for atom in reversed(list(ATOM.finditer(text))):
        if not others or atom[0] != others.pop():
            break
        end = atom.start()
    return text[:end].rstrip()


def learn_reasoning(opening: str, answered: str, called: str) -> ReasoningFormat | None:
    """Learn from the generation prompt, and from reasoning before an answer and before a call."""
    before, _, after = answered.partition(REASONING)
    between, found, tail = after.partition(ANSWER)
    if not found or not between.strip():
        return None
    opener = before[common_start(before, opening)[0] :].strip()
    if not opener:  # the prompt opens it: take atoms back to the one that names it
        atoms = list(ATOM.finditer(before))
        named = [atom for atom in atoms[-3:] if re.search("(?i)think|thought|reason", atom[0])]
        if not named:
            return None
        opener = before[named[-1].start() :].strip()
    # What comes before both an answer and a call closes the reasoning. The rest leads the answer.
    shared = common_start(between, called.partition(REASONING)[2])[0] or len(between.rstrip())
    closing = between[:shared]
    lead = between[shared:]
    headers = [lead.strip()] if lead.strip() else []
    # An answer's closing markup matters only if it has more than special tokens.
    has_words = any(atom.isalpha() for atom in ATOM.findall(tail))
    footers = [tail.strip()] if has_words and tail.lstrip().startswith("<|") else []
    return ReasoningFormat(NAME, [opener], [closing.strip()], closing, lead, headers, footers)


def learn_calls(one: str, two: str | None) -> CallFormat | None:
    """Learn from the markup of one call, and of the same call followed by another."""
    with contextlib.suppress(ParseError, ValueError, IndexError):
        form, end = _learn_first_call(one)
        after = _with_wildcards(one[end:])
        if two and one[:end] == two[:end]:
            # What follows both the first and the last call closes a call.
            between = _with_wildcards(two[end : _second_call_start(form, two, end)])
            in_between, in_after = common_start(between, after)
            separator = between[in_between:]
            ending = after[in_after:]
            if ATOM.findall(separator) != ATOM.findall(form.begin) or ending.strip():
                return replace(form, close=after[:in_after], next=separator or " ", end=ending)
        return replace(form, close=after)
    return None


def _with_wildcards(markup: str) -> str:
    """Replace the ids, names and numbers in markup with WORD."""
    return _VARIES_BY_CALL.sub(WORD, markup)


def _objects(text: str, start: int = 0) -> list[tuple[Any, int, int]]:
    """Return every object in the text, nested ones too, each with its start and end."""
    found = []
    for brace in re.compile("{").finditer(text, start):
        cursor = Cursor(text[brace.start() :], ended=True)
        with contextlib.suppress(ParseError):
            value = complete(ValueReader(cursor, str, loose=True).parse())
            found.append((value, brace.start(), brace.start() + cursor.offset))
    return found


def _learn_first_call(text: str) -> tuple[CallFormat, int]:
    """Return the format as far as the end of a call's arguments, and where they end."""
    name = TOOL_NAMES[0]
    for value, start, end in _objects(text):
        if name in json.dumps(value):
            return CallFormat(NAME, _with_wildcards(text[:start])), end
        if value == ARGUMENTS:
            name_start = text.rindex(name, 0, start)
            begin = _with_wildcards(text[:name_start])
            middle = _with_wildcards(text[name_start + len(name) : start])
            style: Any = "json" if text[start:end].count('"') > 4 else "bare keys"
            return CallFormat(NAME, begin, middle=middle, arguments=style), end
    first_key = next(iter(ARGUMENTS))
    name_start = text.rindex(name, 0, text.index(first_key))
    name_end = name_start + len(name)
    form = CallFormat(NAME, _with_wildcards(text[:name_start]))
    if text.startswith("(", name_end):
        return replace(form, arguments="python"), text.rindex(")") + 1
    return _learn_tags(form, text, name_end)


def _learn_tags(form: CallFormat, text: str, name_end: int) -> tuple[CallFormat, int]:
    """Learn the tags around the probe's arguments: a string, a number, an object and a string.

    The text after the name is `head KEY1 middle1 VALUE1 between KEY2 middle2 ... VALUE4 tail`.
    """
    (key1, value1), (key2, value2), _, (key4, value4) = ARGUMENTS.items()
    head, rest = text[name_end:].split(key1, 1)
    middle1, rest = rest.split(str(value1), 1)
    between, rest = rest.split(key2, 1)
    middle2, rest = rest.split(str(value2), 1)
    _, rest = rest.split(key4, 1)
    _, tail = rest.split(str(value4), 1)
    # What closes a value is in the tail too, and what opens a key is in the head too.
    close_end = common_start(between, tail)[0]
    opener_start = len(without_common_end(between, head))
    if opener_start:
        close_end = min(close_end, opener_start)
    close = between[:close_end]
    opener = between[close_end:]
    if not (close.strip() and opener.strip() and middle1.strip()):
        raise ParseError
    string_word = ""
    for for_string, for_number in zip(ATOM.findall(middle1), ATOM.findall(middle2), strict=True):
        if for_string != for_number:
            string_word = for_string
    middle = WORD.join(middle1.rsplit(string_word, 1)) if string_word else middle1
    tags = Tags(opener, middle, close, string_word)
    form = replace(form, middle=_with_wildcards(without_common_end(head, opener)), arguments=tags)
    return form, len(text) - len(tail) + common_start(tail, close)[0]


def _second_call_start(form: CallFormat, text: str, first_end: int) -> int:
    name_start = text.rindex(TOOL_NAMES[1])
    if form.arguments != "object":
        return name_start
    return min(start for _, start, end in _objects(text, first_end) if start < name_start < end)
