"""Working out a format from how a chat template renders a probe.

A template's rendering of a past reply shows how its model writes one.
"""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..chat_template.probes import ANSWER, ARGUMENTS, CALL_IDS, THOUGHT, TOOL_NAMES
from ..reasoning import ReasoningFormat
from ..tool_parser.cursor import Broken, Cursor, complete
from ..tool_parser.format import ATOM, WORD, CallFormat, Tags
from ..tool_parser.values import ValueReader

NAME = "learnt"
_IN_MARKUP = re.compile("|".join([*CALL_IDS, *TOOL_NAMES, r'(?<=["=:])\d+\b']))


def common_start(first: str, second: str) -> tuple[int, int]:
    """Where the atoms that both begin with end, in each."""
    ends = 0, 0
    for one, other in zip(ATOM.finditer(first), ATOM.finditer(second), strict=False):
        if one[0] != other[0]:
            break
        ends = one.end(), other.end()
    return ends


def without_common_end(text: str, other: str) -> str:
    end = len(text)
    others = ATOM.findall(other)
    for atom in reversed(list(ATOM.finditer(text))):
        if not others or atom[0] != others.pop():
            break
        end = atom.start()
    return text[:end].rstrip()


def learn_reasoning(opening: str, answered: str, called: str) -> ReasoningFormat | None:
    """From the generation prompt, and from a thought before an answer and before a call."""
    before, found, after = answered.partition(THOUGHT)
    between, found, tail = after.partition(ANSWER)
    if not found or not between.strip():
        return None
    opener = before[common_start(before, opening)[0] :].strip()
    if not opener:  # the prompt opens it: take atoms back to the one that names it
        atoms = list(ATOM.finditer(before))
        named = [atom for atom in atoms[-3:] if re.search("(?i)think|thought|reason", atom[0])]
        opener = before[named[-1].start() :].strip() if named else ""
    shared = common_start(between, called.partition(THOUGHT)[2])[0] or len(between.rstrip())
    closing = between[:shared]
    lead = between[shared:]
    if not opener:
        return None
    headers = [lead.strip()] if lead.strip() else []
    # An answer's closing markup matters only if it has more than special tokens.
    has_words = any(atom.isalpha() for atom in ATOM.findall(tail))
    footers = [tail.strip()] if has_words and tail.lstrip().startswith("<|") else []
    return ReasoningFormat(NAME, [opener], [closing.strip()], closing, lead, headers, footers)


def learn_calls(one: str, two: str | None) -> CallFormat | None:
    """From the markup of one call, and of the same call followed by another."""
    with contextlib.suppress(Broken, ValueError, IndexError):
        form, end = _layout(one)
        after = _general(one[end:])
        form = replace(form, close=after)
        if two and one[:end] == two[:end]:
            second = _second_start(form, two, end)
            between = _general(two[end:second])
            close, rest = common_start(between, after)
            following = between[close:]
            if ATOM.findall(following) != ATOM.findall(form.begin) or after[rest:].strip():
                form = replace(form, close=after[:rest], next=following or " ", end=after[rest:])
        return form
    return None


def _general(markup: str) -> str:
    return _IN_MARKUP.sub(WORD, markup)


def _value_at(text: str, start: int) -> tuple[Any, int]:
    cursor = Cursor(text[start:], ended=True)
    return complete(ValueReader(cursor, str, loose=True).parsed()), start + cursor.offset


def _objects(text: str, start: int = 0) -> Sequence[tuple[Any, int, int]]:
    found = []
    for match in re.compile("{").finditer(text, start):
        with contextlib.suppress(Broken):
            value, end = _value_at(text, match.start())
            found.append((value, match.start(), end))
    return found


def _layout(text: str) -> tuple[CallFormat, int]:
    """The format without what follows a call, and where the call ends."""
    name = TOOL_NAMES[0]
    for value, start, end in _objects(text):
        if name in json.dumps(value):
            return CallFormat(NAME, _general(text[:start])), end
        if value == ARGUMENTS:
            place = text.rindex(name, 0, start)
            middle = _general(text[place + len(name) : start])
            style: Any = "json" if text[start:end].count('"') > 4 else "bare keys"
            return (
                CallFormat(NAME, _general(text[:place]), middle=middle, arguments=style),
                end,
            )
    first_key = next(iter(ARGUMENTS))
    place = text.rindex(name, 0, text.index(first_key))
    form = CallFormat(NAME, _general(text[:place]))
    rest = place + len(name)
    if text[rest:].startswith("("):
        return replace(form, arguments="python"), text.rindex(")") + 1
    return _tagged(form, text, rest)


def _tagged(form: CallFormat, text: str, rest: int) -> tuple[CallFormat, int]:
    """The probe's arguments are a string, a number, an object and a string."""
    (key1, value1), (key2, value2), _, (key4, value4) = ARGUMENTS.items()
    head, after = text[rest:].split(key1, 1)
    middle1, after = after.split(str(value1), 1)
    between, after = after.split(key2, 1)
    middle2, after = after.split(str(value2), 1)
    tail = after.split(key4, 1)[1].split(str(value4), 1)[1]
    # What closes a value is in the tail too, and what opens a key is in the head too.
    opener = between[len(without_common_end(between, head)) :]
    close = between[
        : min(common_start(between, tail)[0], len(between) - len(opener) or len(between))
    ]
    opener = between[len(close) :]
    word = ""
    for one, other in zip(ATOM.findall(middle1), ATOM.findall(middle2), strict=True):
        word = one if one != other else word
    if not (close.strip() and opener.strip() and middle1.strip()):
        raise Broken
    middle = WORD.join(middle1.rsplit(word, 1)) if word else middle1
    form = replace(form, middle=_general(without_common_end(head, opener)))
    form = replace(form, arguments=Tags(opener, middle, close, word))
    return form, len(text) - len(tail) + common_start(tail, close)[0]


def _second_start(form: CallFormat, text: str, after: int) -> int:
    place = text.rindex(TOOL_NAMES[1])
    if form.arguments != "object":
        return place
    return min(start for _, start, end in _objects(text, after) if start < place < end)
