"""Where a batch's input is, and the flags that say how to read it."""

from dataclasses import dataclass

from ...errors import InvalidArgument, brief
from ...system.net import public_url

FORMATS = ("jsonl", "json", "csv", "tsv", "txt", "xlsx", "parquet")

_TEXT_TABLES = ("csv", "tsv")
# The formats to which each flag applies.
_FLAG_FORMATS = {
    "header_line": (*_TEXT_TABLES, "xlsx"),
    "repeated_header": (*_TEXT_TABLES, "xlsx"),
    "delimiter": _TEXT_TABLES,
    "quoting": _TEXT_TABLES,
    "short_rows": _TEXT_TABLES,
    "sheet": ("xlsx",),
    "subset": ("data sets",),
    "split": ("data sets",),
}


@dataclass(frozen=True, slots=True)
class InputOptions:
    """Each field but the address is the flag of that name, and None if it was not given."""

    address: str
    format: str | None = None
    encoding: str | None = None
    subset: str | None = None
    split: str | None = None
    header_line: int | None = None
    delimiter: str | None = None
    quoting: str | None = None
    repeated_header: str | None = None
    short_rows: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if (self.header_line or 0) < 0:
            raise InvalidArgument("--header-line counts from 1, and 0 means that there is none.")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise InvalidArgument(
                f"--delimiter takes one character, or the word tab, not {brief(self.delimiter)}."
            )

    @property
    def name(self) -> str:
        """The input's name in messages."""
        return "Standard input" if self.address == "-" else public_url(self.address)

    def check_flags(self, kind: str | None) -> None:
        """Refuse a flag that means nothing for this kind of input."""
        for name, kinds in _FLAG_FORMATS.items():
            if getattr(self, name) is not None and kind not in kinds:
                raise InvalidArgument(
                    f"--{name.replace('_', '-')} is for {', '.join(kinds)}, and {self.name} is "
                    "not read as that. Remove it."
                )
