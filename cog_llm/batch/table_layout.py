"""Results as CSV or TSV, for a spreadsheet. The header grows when a row needs another column."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import IO, Self

from .layouts import Layout, Outcome, begins_like
from .reading.records import Object, as_text
from .reading.splitting import allow_long_cells

_ALWAYS = ("id", "output", "finish_reason", "prompt_tokens", "completion_tokens", "seed", "error")
# A row's second reply is under output_2, and so on.
_PER_REPLY = ("output", "reasoning", "answer", "output_reasoning", "output_answer")
_ORDER = ("id", *_PER_REPLY, "finish_reason", "finish_reasons", "tool_calls", *_ALWAYS[3:])
_NUMBERED = re.compile(rf"({'|'.join(_PER_REPLY)})_(\d{{1,4}})")
# An apostrophe keeps such a cell text. A cell that has some gets one more, so it can be read back.
_FORMULA = re.compile(r"'*+(?:[\t\r]|\s*+[=+\-@\uff1d\uff0b\uff0d\uff20])")
_NEGATIVE = re.compile(r"-[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?")


@dataclass(frozen=True, slots=True)
class TableLayout(Layout):
    delimiter: str
    columns: tuple[str, ...] = ()

    @property
    def header(self) -> bytes:
        # Without the mark, Excel reads UTF-8 as the local code page.
        return codecs.BOM_UTF8 + self._joined(map(_guarded, self.columns)) if self.columns else b""

    def under(self, entry: bytes) -> Self | None:
        bare = entry.removeprefix(codecs.BOM_UTF8)
        if not (bare.startswith((b"id", b'"id"')) and bare.endswith(b"\n")):
            return None
        names = tuple(map(_unguarded, self._split(bare) or ()))
        is_header = set(names) >= set(_ALWAYS) and len(set(names)) == len(names)
        # A row's cells could be these names too, but never all in their own columns.
        if is_header and (not self.columns or names == self.columns or bare != entry):
            return replace(self, columns=names)
        return None

    def widened(self, outcome: Outcome) -> Self:
        names = dict.fromkeys([*self.columns, *_cells(outcome)])
        if len(names) == len(self.columns):
            return self
        return replace(self, columns=tuple(sorted(names, key=_rank)))

    def take(self, file: IO[bytes]) -> bytes:
        lines = []
        quotes = 0
        while line := file.readline():
            lines.append(line)
            if (quotes := quotes + line.count(b'"')) % 2 == 0:
                break
        return b"".join(lines)

    def encode(self, outcome: Outcome) -> bytes:
        cells = _cells(outcome)
        return self._joined(_guarded(as_text(cells.get(name))) for name in self.columns)

    def parse(self, entry: bytes) -> Object | None:
        cells = self._split(entry) if entry.endswith(b"\n") else None
        if not cells or len(cells) != len(self.columns):
            return None
        content: Object = dict(zip(self.columns, map(_unguarded, cells), strict=True))
        if not (content["finish_reason"] or content["error"]):
            return None
        try:
            reasons = json.loads(content.get("finish_reasons") or "null")
            reasons = list(reasons or [content["finish_reason"]])
            texts = [content[_numbered("output", n)] for n in range(len(reasons))]
        except (ValueError, TypeError, KeyError, RecursionError):
            return None
        return content | {"output": texts, "finish_reasons": reasons}

    def is_torn(self, entry: bytes) -> bool:
        if not self.columns:
            start = codecs.BOM_UTF8 + f"id{self.delimiter}output".encode()
            return not entry.endswith(b"\n") and begins_like(entry, start)
        is_open = entry.count(b'"') % 2 == 1
        if entry.endswith(b"\n") and not is_open:
            return False
        if any(map(self.parse, entry.splitlines(keepends=True)[1:])):
            return False  # a stray quote, with whole rows after it
        cells = self._split(entry.rstrip(b"\0") + b'"' * is_open, errors="ignore")
        return cells is not None and len(cells) <= len(self.columns)

    def moved(self, entry: bytes, old: Self) -> bytes:
        if old == self:
            return entry
        cells = dict(zip(old.columns, self._split(entry) or (), strict=True))
        return self._joined(cells.get(name, "") for name in self.columns)

    def _joined(self, cells: Iterable[str]) -> bytes:
        text = io.StringIO(newline="")
        csv.writer(text, delimiter=self.delimiter).writerow(cells)
        return text.getvalue().encode(errors="backslashreplace")

    def _split(self, entry: bytes, errors: str = "strict") -> list[str] | None:
        allow_long_cells()
        try:
            lines = [entry.decode(errors=errors)]
            return next(csv.reader(lines, delimiter=self.delimiter, strict=True))
        except (csv.Error, UnicodeDecodeError):
            return None


def _guarded(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE.fullmatch(text) else text


def _unguarded(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def _numbered(name: str, reply: int) -> str:
    return f"{name}_{reply + 1}" if reply else name


def _rank(name: str) -> tuple[int, int]:
    match = _NUMBERED.fullmatch(name)
    name, reply = (match[1], int(match[2])) if match else (name, 1)
    return (_ORDER.index(name), reply) if name in _ORDER else (len(_ORDER), 0)


def _cells(outcome: Outcome) -> Object:
    results = outcome.results
    cells: Object = dict.fromkeys(_ALWAYS)
    for name, value in (_from_openai(results) if "custom_id" in results else results).items():
        if name in _PER_REPLY:
            cells |= {_numbered(name, n): text for n, text in enumerate(value)}
        elif name == "usage":
            cells |= {key: value[key] for key in ("prompt_tokens", "completion_tokens")}
        elif name == "error":
            cells[name] = value and f"{value['code']} {value['message']}"
        else:
            cells[name] = value
    for name, value in outcome.carried.items():
        if name in cells or _NUMBERED.fullmatch(name):
            while name in cells or name in outcome.carried:
                name = f"input_{name}"
        cells[name] = value
    return cells


def _from_response(body: Object) -> Object:
    items = body["output"]
    counts = body["usage"]
    parts = [part for item in items if item["type"] == "message" for part in item["content"]]
    reason = "tool_calls" if any(item["type"] == "function_call" for item in items) else "stop"
    return {
        "output": ["".join(part["text"] for part in parts)],
        "finish_reason": "length" if body["status"] == "incomplete" else reason,
        "prompt_tokens": counts["input_tokens"],
        "completion_tokens": counts["output_tokens"],
        "response": body,
    }


def _from_openai(line: Object) -> Object:
    results = {"id": line["custom_id"], "error": line["error"]}
    if not line["response"]:
        return results
    if "choices" not in (body := line["response"]["body"]):
        return results | _from_response(body)
    reasons = [choice["finish_reason"] for choice in body["choices"]]
    texts = [c["message"]["content"] if "message" in c else c["text"] for c in body["choices"]]
    results |= {"output": texts, "finish_reason": "length" if "length" in reasons else reasons[0]}
    results |= {"finish_reasons": reasons} if len(reasons) > 1 else {}
    return results | {"usage": body["usage"], "response": body}
