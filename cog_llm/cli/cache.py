"""List the downloads and conversions that are kept, or remove some."""

import argparse
import contextlib
import time
from collections.abc import Sequence

from ..config import Settings
from ..errors import CacheInUse, InvalidArgument, brief, suggest
from ..system.log import size_text
from ..system.net import public_url
from ..weights.cache.listing import CacheItem, list_stored, shared_downloads
from ..weights.sources.versions import forget_removed_versions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("list", "remove"), help="what to do")
    parser.add_argument("names", nargs="*", metavar="NAME", help="a model or an entry, as listed")
    parser.add_argument("--all", action="store_true", help="remove whatever is not in use")


async def run(arguments: argparse.Namespace, settings: Settings) -> int:
    stored = list_stored(settings.cache_root)
    names = list(arguments.names)
    if arguments.model:
        names.append(arguments.model)
    if arguments.action == "remove" and bool(names) == arguments.all:
        raise InvalidArgument("Name what to remove, as `cog-llm cache list` does, or give --all.")
    groups = [_named(name, stored) for name in names]
    if names:
        stored = [item for item in stored if any(item in group for group in groups)]
    shared = shared_downloads(stored)
    if arguments.action == "list":
        _print_table(stored)
        print(f"{size_text(sum(item.size for item in stored))} in {settings.cache_root}")
    else:
        _remove(stored, skip_busy=arguments.all)
        forget_removed_versions(settings.cache_root)
    if shared:
        print("\nOther programs share the Hub's own cache, so these are left to `hf cache rm`:")
        for repo, size in shared.items():
            print(f"  model/{repo}  {size_text(size)}")
    return 0


def _named(name: str, stored: Sequence[CacheItem]) -> list[CacheItem]:
    """Return the entry with this name, or all that was made from the model with it."""
    model = public_url(name.partition("#sha256=")[0])
    found = [item for item in stored if item.path.name == name or item.is_from(model)]
    if not found:
        known = {origin for item in stored for origin in item.origins}
        advice = suggest(name, known) if known else "It is empty."
        raise InvalidArgument(f"The cache has nothing of {brief(public_url(name))}. {advice}")
    return found


def _print_table(stored: Sequence[CacheItem]) -> None:
    if not stored:
        return
    rows = [("MODEL", "KIND", "SIZE", "LAST USED", "ENTRY")]
    for item in stored:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(item.last_used))
        model = " + ".join(item.origins)
        used = "in use" if item.is_in_use else when
        rows.append((model, item.kind, size_text(item.size), used, item.path.name))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _remove(stored: Sequence[CacheItem], *, skip_busy: bool) -> None:
    busy = [item for item in stored if item.is_in_use]
    if busy and not skip_busy:
        raise CacheInUse(f"{busy[0].origins[-1]} is in use, so nothing was removed. Stop it first.")
    freed = 0
    for item in stored:
        with contextlib.nullcontext(False) if item in busy else item.claimed() as is_free:
            if is_free:
                item.delete()
                freed += item.size
        outcome = "Removed" if is_free else "Kept, since it is in use:"
        print(f"{outcome} {' + '.join(item.origins)} ({item.kind}, {size_text(item.size)})")
    print(f"Freed {size_text(freed)}.")
