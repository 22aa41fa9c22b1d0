"""Parquet files and Hugging Face data sets. Each needs an extra, and both come as Arrow batches."""

import importlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...errors import CogLLMError, MissingExtra, UnreadableInput, brief, suggest
from ...system.net import redact
from .options import InputOptions
from .records import Record, as_json

_BATCH_ROWS = 256
_BUFFER_BYTES = 1 << 20


def _library(module: str, extra: str, name: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtra(
            f"Reading {name} needs the {extra} extra ({error}). Install cog-llm[{extra}]; in "
            f"its source folder, that is `pip install '.[{extra}]'`."
        ) from None


@contextmanager
def library_errors(name: str) -> Iterator[None]:
    """Turn a reading library's errors, which have no base in common, into ours."""
    try:
        yield
    except CogLLMError:
        raise
    except Exception as error:  # noqa: BLE001
        reason = redact(" ".join(str(error).split()))[:400] or type(error).__name__
        raise UnreadableInput(f"Cannot read {name}: {reason}") from None


def _records(name: str, batches: Callable[[], Iterable[Any]]) -> Iterator[Record]:
    with library_errors(name):
        rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches())
        for index, cells in enumerate(rows):
            yield Record(f"row {index}", as_json(cells))


def read_parquet(path: Path, name: str) -> Iterator[Record]:
    parquet = _library("pyarrow.parquet", "parquet", name)

    def batches() -> Iterator[Any]:
        # Without a buffer size it reads a whole row group, which can be the whole file.
        with parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            yield from file.iter_batches(_BATCH_ROWS, use_threads=False)

    return _records(name, batches)


def open_data_set(location: str, options: InputOptions) -> Callable[[], Iterator[Record]]:
    """Return a reader for a folder or a Hub id. The library keeps the rows on disk, mapped."""
    options.check_flags("data sets")
    split = options.split
    datasets = _library("datasets", "datasets", location)
    with library_errors(location):
        if any(Path(location, name).exists() for name in ("state.json", "dataset_dict.json")):
            if options.subset:
                raise UnreadableInput(f"{location} has no subsets. Remove --subset.")
            found = datasets.load_from_disk(location)
        else:
            found = datasets.load_dataset(location, options.subset)
    if isinstance(found, dict):
        if split is None and len(found) > 1:
            raise UnreadableInput(f"{location} has the splits {', '.join(found)}. Give --split.")
        if split is not None and split not in found:
            raise UnreadableInput(
                f"{location} has no split {brief(split)}. {suggest(split, found)}"
            )
        found = found[split or next(iter(found))]
    elif split not in (None, str(found.split)):
        raise UnreadableInput(f"{location} has no splits to choose from. Remove --split.")
    return lambda: _records(location, lambda: found.with_format("arrow").iter(_BATCH_ROWS))
