"""From what the user named as the input to its records, which can be read more than once."""

import shutil
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...errors import InvalidArgument, UnreadableInput
from ...system.net import public_url
from .arrow import library_errors, open_data_set, read_parquet
from .json_rows import read_json
from .records import Record
from .tables import Table
from .text import TextFile, read_plain

FORMATS = ("jsonl", "json", "csv", "tsv", "txt", "parquet")
_BY_SUFFIX = {name: name for name in FORMATS} | {"ndjson": "jsonl", "tab": "tsv", "pq": "parquet"}
_HUB = "hf://datasets/"

Reader = Callable[[], Iterator[Record]]


@dataclass(frozen=True, slots=True)
class Location:
    address: str
    format: str | None = None
    encoding: str | None = None
    subset: str | None = None
    split: str | None = None

    @property
    def name(self) -> str:
        return "Standard input" if self.address == "-" else public_url(self.address)


class RowSource:
    def __init__(self, location: Location, wanted: Collection[str], cleanup: ExitStack) -> None:
        """A table's header has one of the `wanted` names. This may download, so it blocks."""
        self.name = location.name
        self.is_table = False  # so its cells are all text
        with self._reading():
            self._read = self._open(location, wanted, cleanup)

    def records(self) -> Iterator[Record]:
        with self._reading():
            yield from self._read()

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
        address, path = location.address, Path(location.address)
        if address.startswith(_HUB):
            parts = address.removeprefix(_HUB).strip("/").split("/", 2)
            if len(parts) < 3:
                return open_data_set("/".join(parts), location.subset, location.split)
            path = _hub_file("/".join(parts[:2]), parts[2])
        elif "://" in address:
            raise UnreadableInput(
                f"Download {self.name} first. An input is a file, a folder or {_HUB}OWNER/NAME."
            )
        elif address and path.is_dir():
            return open_data_set(address, location.subset, location.split)
        elif address == "-" or path.is_fifo() or path.is_char_device():
            path = _spooled(address, cleanup)
        elif not path.exists():
            raise UnreadableInput(
                f"There is nothing at {address!r}. Give a file, a data set's folder, or "
                f"{_HUB}OWNER/NAME."
            )
        if location.subset or location.split:
            raise InvalidArgument(
                f"--subset and --split are for data sets, and {self.name} is a file."
            )
        suffix = address.lower().removesuffix(".gz").rpartition(".")[2]
        kind = location.format or _BY_SUFFIX.get(suffix)
        if kind == "parquet":
            return partial(read_parquet, path, self.name)
        file = TextFile(path, self.name, location.encoding)
        if kind in ("csv", "tsv"):
            self.is_table = True
            return Table(file, wanted).records
        if kind is None and not _start(file).lstrip().startswith(("{", "[")):
            raise UnreadableInput(
                f"The name {self.name!r} does not tell its format. Give --format with one of: "
                f"{', '.join(FORMATS)}."
            )
        if kind == "txt" and not location.format:
            _check_is_plain(file)
        return partial(read_plain if kind == "txt" else read_json, file)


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
