"""Writing the tarball that `COG_WEIGHTS` takes."""

import gzip
import io
import lzma
import re
import tarfile
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

import zstandard
from tqdm.utils import CallbackIOWrapper

from ..config import Settings
from ..config.files import read_text
from ..config.packed import CHAT_TEMPLATE_FILE, settings_to_pack, with_packed
from ..errors import InvalidArgument
from . import manifest
from .cache import require_space, storage_errors
from .cache.checksums import sha256_of
from .model import WEIGHTS_FILE, Kind, Model, more_templates, tokenizer_files
from .progress import ByteProgress
from .sources.local import TRAINING_STATE
from .tensorrt_build import EngineBuild

# Weights hardly compress, so the fastest levels lose next to nothing.
_COMPRESSORS: dict[tuple[str, ...], Callable[[IO[bytes]], Any]] = {
    (".tar",): nullcontext,
    (".tar.gz", ".tgz"): lambda file: gzip.GzipFile("", "wb", 1, file, mtime=0),
    (".tar.xz",): partial(lzma.LZMAFile, mode="wb", preset=0),
    (".tar.zst",): lambda file: zstandard.ZstdCompressor(write_checksum=True).stream_writer(
        file, closefd=False
    ),
}
_TARBALL_SUFFIXES = tuple(suffix for suffixes in _COMPRESSORS for suffix in suffixes)
# A trainer's logs and checkpoints. These and its training_args.bin can hold its tokens.
_TRAINING_FOLDER = re.compile(r"(checkpoint-\d+|runs|wandb|mlruns)/")


@dataclass(frozen=True, slots=True)
class Packed:
    """A tarball that was written."""

    size: int
    checksum: str
    settings: list[str]  # the names of those that it carries


def check_output(output: Path, *, overwrite: bool) -> None:
    """Refuse an output path that cannot be written, before any long work."""
    if not output.name.endswith(_TARBALL_SUFFIXES):
        raise InvalidArgument(f"The output must end in one of {', '.join(_TARBALL_SUFFIXES)}.")
    if not output.parent.is_dir():
        raise InvalidArgument(f"The folder {output.parent} does not exist. Create it first.")
    if output.is_dir() or (output.exists() and not overwrite):
        raise InvalidArgument(f"{output} exists. Choose another name, or add --force.")


def pack(model: Model, output: Path, settings: Settings | None = None) -> Packed:
    """Write the model, with the settings that describe it. The same files give the same bytes."""
    settings = with_packed(settings or Settings(), model.settings)
    carried = settings_to_pack(settings)
    if model.kind is Kind.TENSORRT:
        EngineBuild.read(model).check_files(model)
    staged = output.with_name(f".{output.name}.partial")
    compress = next(v for k, v in _COMPRESSORS.items() if output.name.endswith(k))
    with storage_errors(output.parent):
        files = _files(model)
        if settings.chat_template:
            read_text(settings.chat_template)  # which names a file that cannot be read
            files[CHAT_TEMPLATE_FILE] = settings.chat_template
        sizes = {name: files[name].stat().st_size for name in _small_files_first(files)}
        require_space(output.parent, sum(sizes.values()), f"Writing {output.name}")
        listing = manifest.manifest_bytes(model.identity, model.engine, carried, sizes)
        try:
            with staged.open("wb") as file, compress(file) as stream:
                _write(stream, listing, files, sizes)
            checksum = sha256_of(staged)
            staged.replace(output)
        finally:
            staged.unlink(missing_ok=True)
    return Packed(output.stat().st_size, checksum, list(carried))


def _files(model: Model) -> dict[str, Path]:
    """Return the files to pack, by their names in the tarball."""
    files = {str(path.relative_to(model.folder)): path for path in model.folder.rglob("*")}
    files |= {name: model.folder / name for name in more_templates(model.folder)}  # past a link
    if model.tokenizer_folder != model.folder:
        # All or nothing: files of two tokenizers would mix.
        for name in tokenizer_files(model.folder):
            del files[name]
        files |= {n: model.tokenizer_folder / n for n in tokenizer_files(model.tokenizer_folder)}
        files.setdefault(
            "generation_config.json", model.tokenizer_folder / "generation_config.json"
        )
    return {name: path for name, path in files.items() if path.is_file() and _belongs(name)}


def _small_files_first(names: Iterable[str]) -> list[str]:
    """Put the weights last, so that an engine can start on the other files while they download."""
    return sorted(names, key=lambda name: (bool(WEIGHTS_FILE.fullmatch(name)), name))


def _belongs(name: str) -> bool:
    """Say whether a file in the model's folder is part of the model."""
    is_written_anew = name in (manifest.NAME, CHAT_TEMPLATE_FILE)
    is_from_training = TRAINING_STATE.fullmatch(name) or _TRAINING_FOLDER.match(name)
    is_hidden = "/." in f"/{name}"
    return not (
        is_written_anew or is_from_training or is_hidden or name.endswith(_TARBALL_SUFFIXES)
    )


def _write(
    stream: IO[bytes], listing: bytes, files: dict[str, Path], sizes: dict[str, int]
) -> None:
    def header(name: str, size: int) -> tarfile.TarInfo:
        info = tarfile.TarInfo(name)
        info.size = size
        return info

    with (
        ByteProgress(desc="Packing", total=sum(sizes.values())) as progress,
        tarfile.open(fileobj=stream, mode="w|", bufsize=1 << 16) as archive,
    ):
        archive.addfile(header(manifest.NAME, len(listing)), io.BytesIO(listing))
        for name, size in sizes.items():
            with files[name].open("rb") as content:
                counted = CallbackIOWrapper(progress.update, content, "read")
                archive.addfile(header(name, size), cast("IO[bytes]", counted))
