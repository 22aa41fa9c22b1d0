"""A model's files, wherever they come from."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import GenericError
from ...request.identity import Identity
from ..cache.checksums import DIGESTS
from ..cache.store import INVENTORY
from ..convert.shards import tensor_files


@dataclass(frozen=True, slots=True)
class Source:
    """A model's files, of which the large ones are fetched or made only when they are asked for."""

    name: str  # safe to show
    folder: Path  # holds at least the config and the tokenizer
    names: Collection[str]  # of all its files, fetched or not
    # Returns a cache key that differs for different bytes. For a local folder, it reads them.
    key: Callable[[], str]
    identity: Callable[[], Identity]
    # Returns a folder that has the weights too.
    whole: Callable[[], Path]
    # Returns a folder that has at least the named files.
    part: Callable[[Sequence[str]], Path]
    # Gives the checkpoint's safetensors files, each once it is there, to be read once. It may write
    # them into the empty folder that it gets.
    tensors: Callable[[Path], Iterable[Path]]
    # Returns the size of one of its files, without fetching it.
    size_of: Callable[[str], int]
    is_on_hub: bool = False
    is_local: bool = False  # among the user's own files
    base: "Source | None" = None  # set if this is that base with an adapter merged in
    adapter: str = ""  # that adapter's name
    file: str = ""  # the one GGUF file that was named, among the folder's others
    stamp: str = ""  # of local files: it changes whenever they are written
    settings: Mapping[str, Any] = field(default_factory=dict)  # that `cog-llm pack` carried
    made_from_hub: Sequence[str] = ()  # for a merge or a GGUF model: see `hub_models`

    @property
    def hub_models(self) -> list[str]:
        """The names of the models on the Hub that it is made from."""
        return [self.name] if self.is_on_hub else list(self.made_from_hub)

    def quick_key(self) -> str:
        """Return a key for an entry that is cheaper to make again than the files are to read."""
        return self.stamp or self.key()

    @property
    def merged(self) -> list[str]:
        """The names of the adapters that are merged into it."""
        return [*self.base.merged, self.adapter] if self.base else []

    @property
    def origins(self) -> list[str]:
        """The names of the base and of those adapters."""
        return [*self.base.origins, self.adapter] if self.base else [self.name]


def open_folder(
    name: str, folder: Path, key: Callable[[], str], identity: Callable[[], Identity]
) -> Source:
    """Open a folder that has all of a model's files."""
    names = [path.name for path in folder.iterdir() if path.name not in (INVENTORY, DIGESTS)]
    if all(item.startswith(".") for item in names):
        raise GenericError(f"{name} is empty. Put the model's files there, or name another model.")
    return Source(
        name,
        folder,
        names,
        key,
        identity,
        whole=lambda: folder,
        part=lambda _: folder,
        size_of=lambda file: (folder / file).stat().st_size,
        tensors=lambda _: [folder / file for file in tensor_files(name, folder, names)],
    )


def open_unpacked(name: str, entry: Path, version: str) -> Source:
    """Open a tarball's entry in the cache, inside any folders that wrap its files."""
    folder = entry
    while not any((folder / n).exists() for n in ("config.json", "adapter_config.json")):
        inside = [p for p in folder.iterdir() if p.is_dir() and not p.is_symlink()]
        inside = [p for p in inside if not p.name.startswith((".", "__MACOSX"))]
        if len(inside) != 1:
            break
        folder = inside[0]
    return open_folder(name, folder, lambda: entry.name, lambda: Identity(name, version))
