"""Choosing the reader for what the user named as the input."""

import shutil
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from ...errors import UnreadableInput
from .arrow import library_errors, open_data_set, read_parquet
from .csv_rows import CsvTable
from .json_rows import read_json
from .options import FORMATS, InputOptions
from .records import Object, Record
from .text import TextFile, read_plain

_OTHER_SUFFIXES = {"ndjson": "jsonl", "tab": "tsv", "pq": "parquet", "xlsm": "xlsx"}
_HUB = "hf://datasets/"

Reader = Callable[[], Iterator[Record]]


class RowSource:
    """An input's records, which can be read more than once. Opening it may download, and blocks.

    A table's header is the row that has one of the `wanted` names.
    """

    def __init__(self, options: InputOptions, wanted: Collection[str], cleanup: ExitStack) -> None:
        self.name = options.name
        self.is_table = False  # so its cells are all text
        self._options = options
        self._wanted = wanted
        self._cleanup = cleanup
        with self._file_errors():
            self._read = self._open()

    def records(self) -> Iterator[Record]:
        with self._file_errors():
            yield from self._read()

    def first_cells(self) -> Object:
        """Return the cells of the first record that has any."""
        return next((record.cells for record in self.records() if record.cells), {})

    @contextmanager
    def _file_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, UnicodeError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise UnreadableInput(f"Cannot read {self.name}: {reason}.") from None

    def _open(self) -> Reader:
        address = self._options.address
        path = Path(address)
        if address.startswith(_HUB):
            parts = address.removeprefix(_HUB).strip("/").split("/", 2)
            if len(parts) < 3:
                return open_data_set("/".join(parts), self._options)
            path = _hub_file("/".join(parts[:2]), parts[2])
        elif "://" in address:
            raise UnreadableInput(
                f"Download {self.name} first. An input is a file, a folder or {_HUB}OWNER/NAME."
            )
        elif address and path.is_dir():
            return open_data_set(address, self._options)
        elif address == "-" or path.is_fifo() or path.is_char_device():
            path = self._copy_pipe(address)
        elif not path.exists():
            raise UnreadableInput(
                f"There is nothing at {address!r}. Give a file, a data set's folder, or "
                f"{_HUB}OWNER/NAME."
            )
        return self._open_file(path)

    def _open_file(self, path: Path) -> Reader:
        options = self._options
        suffix = options.address.lower().removesuffix(".gz").rpartition(".")[2]
        kind = options.format or _OTHER_SUFFIXES.get(suffix, suffix)
        options.check_flags(kind)
        self.is_table = kind in ("csv", "tsv", "xlsx")
        if kind == "parquet":
            return partial(read_parquet, path, self.name)
        if kind == "xlsx":
            from .workbooks import SheetTable  # openpyxl is slow to import

            return SheetTable(path, self._wanted, options, self._cleanup).records
        file = TextFile(path, self.name, options.encoding)
        if self.is_table:
            return CsvTable(file, self._wanted, options, "\t" if kind == "tsv" else ",").records
        if kind == "txt":
            if not options.format:
                _check_is_plain(file)
            return partial(read_plain, file)
        if kind not in FORMATS and not file.start.lstrip().startswith(("{", "[")):
            raise UnreadableInput(
                f"The name {self.name!r} does not tell its format. Give --format with one of: "
                f"{', '.join(FORMATS)}."
            )
        return partial(read_json, file)

    def _copy_pipe(self, address: str) -> Path:
        """Copy a pipe, which can be read only once, to a nameless temporary file."""
        copy = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        is_stdin = address == "-"
        with open(0 if is_stdin else address, "rb", buffering=0, closefd=not is_stdin) as pipe:
            shutil.copyfileobj(pipe, copy)
        copy.flush()
        return Path(f"/dev/fd/{copy.fileno()}")


def _check_is_plain(file: TextFile) -> None:
    """Refuse a .txt file that holds a table or JSON, as spreadsheets and editors save them."""
    first = file.start.lstrip().partition("\n")[0]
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
