"""From what the user named as the input to its records, which can be read more than once."""

import itertools
import shutil
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ...errors import InvalidArgument, UnreadableInput
from ...system.log import logger
from ...system.net import public_url
from .arrow import library_errors, open_data_set, read_parquet
from .first_tables import read_first_table
from .grid import TableHints
from .json_rows import read_json
from .records import Record
from .tables import Table
from .text import TextFile, read_plain
from .warnings import Remark, Remarks

FORMATS = ("jsonl", "json", "csv", "tsv", "txt", "xlsx", "parquet")
_BY_SUFFIX = {name: name for name in FORMATS} | {"ndjson": "jsonl", "tab": "tsv", "pq": "parquet"}
_BY_SUFFIX |= {"xlsm": "xlsx"}
_HUB = "hf://datasets/"

Reader = Callable[[], Iterator[Record | Remark]]


@dataclass(frozen=True, slots=True)
class Location:
    address: str
    format: str | None = None
    encoding: str | None = None
    subset: str | None = None
    split: str | None = None
    hints: TableHints = field(default_factory=TableHints)

    @property
    def name(self) -> str:
        return "Standard input" if self.address == "-" else public_url(self.address)


class RowSource:
    def __init__(
        self,
        location: Location,
        wanted: Collection[str],
        cleanup: ExitStack,
        *,
        first_rules: bool = False,
    ) -> None:
        """A table's header has one of the `wanted` names. This may download, so it blocks."""
        self.name = location.name
        self.is_table = False  # so its cells are all text
        self._first_rules = first_rules and location.hints == TableHints()
        self._unit = "line"
        self._has_remarked = False
        with self._reading():
            self._read = self._open(location, wanted, cleanup)

    def records(self) -> Iterator[Record]:
        """The first pass that reaches the end logs what was skipped or decided."""
        remarks = Remarks()
        with self._reading():
            for found in self._read():
                if isinstance(found, Record):
                    yield found
                else:
                    remarks.add(found)
        if not self._has_remarked:
            self._has_remarked = True
            remarks.log(self.name, self._unit)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise UnreadableInput(
                f"{self.name} is cut short, or is not in the encoding it seems to be "
                f"({getattr(error, 'reason', error)}). Save it as UTF-8."
            ) from None
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise UnreadableInput(f"Cannot read {self.name}: {reason}.") from None

    def _open(self, location: Location, wanted: Collection[str], cleanup: ExitStack) -> Reader:
        address = location.address
        path = Path(location.address)
        if address.startswith(_HUB):
            parts = address.removeprefix(_HUB).strip("/").split("/", 2)
            if len(parts) < 3:
                _check_hints(location, "a data set")
                return open_data_set("/".join(parts), location.subset, location.split)
            path = _hub_file("/".join(parts[:2]), parts[2])
        elif "://" in address:
            raise UnreadableInput(
                f"Download {self.name} first. An input is a file, a folder or {_HUB}OWNER/NAME."
            )
        elif address and path.is_dir():
            _check_hints(location, "a data set")
            return open_data_set(address, location.subset, location.split)
        elif address == "-" or path.is_fifo() or path.is_char_device():
            path = _spooled(address, cleanup)
        elif not path.exists():
            raise UnreadableInput(
                f"There is nothing at {address!r}. Give a file, a data set's folder, or "
                f"{_HUB}OWNER/NAME."
            )
        return self._open_file(path, location, wanted, cleanup)

    def _open_file(
        self, path: Path, location: Location, wanted: Collection[str], cleanup: ExitStack
    ) -> Reader:
        if location.subset or location.split:
            raise InvalidArgument(
                f"--subset and --split are for data sets, and {self.name} is a file."
            )
        suffix = location.address.lower().removesuffix(".gz").rpartition(".")[2]
        kind = location.format or _BY_SUFFIX.get(suffix)
        _check_hints(location, kind)
        if kind == "parquet":
            return partial(read_parquet, path, self.name)
        if kind == "xlsx":
            from .sheets import Sheet

            self.is_table = True
            self._unit = "row"
            return Sheet(path, self.name, wanted, location.hints, cleanup).records
        file = TextFile(path, self.name, location.encoding)
        if kind in ("csv", "tsv"):
            self.is_table = True
            table = partial(Table, file, wanted, location.hints, is_tsv=kind == "tsv")
            if self._first_rules:
                return _as_it_began(partial(read_first_table, file, wanted), table, self.name)
            return table().records
        if kind is None and not _start(file).lstrip().startswith(("{", "[")):
            raise UnreadableInput(
                f"The name {self.name!r} does not tell its format. Give --format with one of: "
                f"{', '.join(FORMATS)}."
            )
        if kind == "txt" and not location.format:
            _check_is_plain(file)
        return partial(read_plain if kind == "txt" else read_json, file)


def _check_hints(location: Location, kind: str | None) -> None:
    hints = location.hints
    texts = ("csv", "tsv")
    for flag, value, kinds in (
        ("--header-line", hints.header_line, (*texts, "xlsx")),
        ("--repeated-header", hints.keeps_repeated_header, (*texts, "xlsx")),
        ("--delimiter", hints.delimiter, texts),
        ("--quoting", hints.quoting, texts),
        ("--sheet", hints.sheet, ("xlsx",)),
    ):
        if value is not None and kind not in kinds:
            raise InvalidArgument(
                f"{flag} is for {', '.join(kinds)}, and {location.name} is not read as that. "
                "Remove it, or give --format."
            )


def _as_it_began(
    first: Callable[[], Iterator[Record]], table: Callable[[], Table], name: str
) -> Reader:
    """Other rows would have other ids and seeds, so an old job keeps its own, with a warning."""
    if next(first(), None) is None:
        return table().records  # which says what is wrong
    try:
        today = (found for found in table().records() if isinstance(found, Record))
        pairs = itertools.zip_longest(first(), today)
        record = next((new or old for old, new in pairs if old != new), None)
        change = f"would read it differently from {record.place} on." if record else None
    except UnreadableInput as error:
        change = f"would refuse it: {error.detail}"
    if change:
        logger.warning(
            "This job goes on reading %s as the release that began it did, which may lose rows. A "
            "new job, with another -o, %s",
            name,
            change,
        )
        return first
    return table().records


def _start(file: TextFile) -> str:
    with file.open() as stream:
        return stream.read(4096)


def _check_is_plain(file: TextFile) -> None:
    """Spreadsheets save tab-separated tables as .txt, and editors add .txt to any name."""
    first = _start(file).lstrip().partition("\n")[0]
    if "\t" in first.strip() or first.startswith('{"'):
        kind = "jsonl" if first.startswith("{") else "tsv"
        raise UnreadableInput(
            f"{file.name} starts like {kind.upper()}. Give --format {kind}, or --format txt to "
            "take each line as a prompt."
        )


def _hub_file(repo: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    with library_errors(f"{_HUB}{repo}/{name}"):
        return Path(hf_hub_download(repo, name, repo_type="dataset"))


def _spooled(address: str, cleanup: ExitStack) -> Path:
    """A pipe can be read only once. The copy has no name, so not even SIGKILL leaves it behind."""
    copy = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    is_stdin = address == "-"
    with open(0 if is_stdin else address, "rb", buffering=0, closefd=not is_stdin) as pipe:
        shutil.copyfileobj(pipe, copy)
    copy.flush()
    return Path(f"/dev/fd/{copy.fileno()}")
