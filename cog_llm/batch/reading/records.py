"""What every reader yields."""

import base64
import datetime
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ...errors import MissingColumn, brief
from ...limits import MAX_BODY_BYTES

Object = dict[str, Any]

# A row may be as large as a request. Without a limit, one stray quote would load a whole file.
MAX_ROW_CHARS = MAX_BODY_BYTES


@dataclass(frozen=True, slots=True)
class Record:
    place: str  # such as "line 7"
    cells: Object = field(default_factory=dict)
    problem: str | None = None  # why it cannot run


def loose(name: str) -> str:
    """A column's name without the differences that people do not mean."""
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().casefold())


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def as_json(value: Any) -> Any:
    """The nearest value that JSON has."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def no_such_column(
    where: str, wanted: Iterable[str], found: Iterable[str], advice: str = ""
) -> MissingColumn:
    names = [brief(name, 30) for name in found if name]
    listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    return MissingColumn(
        f"{where} has no column {' or '.join(map(brief, wanted))}, only {listed or 'none'}. "
        "--prompt-column names the prompt's column, and --template makes a prompt from several."
        + advice
    )
