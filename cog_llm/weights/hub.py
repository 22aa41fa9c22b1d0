"""Models on the Hugging Face Hub.

The small files come first, and are kept in our cache with the commit they belong to. So an
unsupported model is refused before its weights are downloaded, and a later start needs no network.
"""

import contextlib
import json
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ..errors import CorruptWeights, DownloadFailed, ModelGated, ModelNotFound
from ..system.log import logger
from ..system.net import redact
from ..system.rate_limits import retry_after
from ..system.shortages import shortage_behind
from . import cog_vllm
from .cache import Cache, require_space
from .convert.layout import INDEX, SINGLE, tensor_files
from .digests import looks_zeroed
from .model import MORE_TEMPLATES, TOKENIZER_FILES, Kind, more_templates
from .sources import Source

_SMALL_FILES = ("config.json", "generation_config.json", INDEX, cog_vllm.NAME, *TOKENIZER_FILES)
_SUFFIXES = (".xml", ".engine", ".json", ".model", ".txt", ".jinja", ".tiktoken", ".py")
_TEMPLATE = re.compile(rf"{MORE_TEMPLATES}/[^/]+\.jinja")
_LISTING = ".hub.json"
_WEIGHTS = (".safetensors", ".bin", ".engine")

T = TypeVar("T")
Listing = tuple[str, dict[str, int | None]]  # a commit, and the size of each of its files


def open_hub(repo: str, revision: str | None, cache: Cache, hub_cache: Path | None) -> Source:
    def fetch_small_files(staging: Path) -> None:
        commit, sizes = _list_files(repo, revision, hub_cache)
        small = {name: size for name, size in sizes.items() if name in _SMALL_FILES}
        for path in _download(repo, commit, small, hub_cache):
            shutil.copyfile(path, staging / path.name)
        (staging / _LISTING).write_text(json.dumps({"commit": commit, "files": sizes}))

    folder = listed = cache.entry("hub", repo, [repo, revision], fetch_small_files, [repo])
    listing = json.loads((folder / _LISTING).read_text())
    commit, sizes = listing["commit"], listing["files"]

    def list_anew() -> None:
        _ask_for_files(repo, revision)  # the old list stays while there is no better one
        cache.discard(listed)

    if is_guess := all(size is None for size in sizes.values()):
        cache.guesses.append(list_anew)

    def download(names: Sequence[str], again: Collection[str] = ()) -> list[Path]:
        return _download(repo, commit, {name: sizes.get(name) for name in names}, hub_cache, again)

    def fetch(names: Sequence[str], staging: Path) -> None:
        # Ours is a link to the Hub's copy, so that is damaged too.
        damaged = [name for name in names if staging.with_suffix("") / name in cache.damaged]
        for name, path in zip(names, download(names, damaged), strict=True):
            (staging / name).parent.mkdir(exist_ok=True)
            try:
                os.link(path.resolve(), staging / name)
            except OSError:
                shutil.copyfile(path, staging / name)

    def part(names: Sequence[str]) -> Path:
        return cache.entry("hub", repo, [repo, commit, *names], partial(fetch, names), [repo])

    if templates := sorted(filter(_TEMPLATE.fullmatch, sizes)):
        folder = part([name for name in _SMALL_FILES if name in sizes] + templates)

    def fetch_whole(staging: Path) -> None:
        # A checkpoint often has its weights in several formats, and one is enough.
        is_checkpoint = Kind.of(folder, sizes.keys()) is Kind.CHECKPOINT
        has_tensors = is_checkpoint and sizes.keys() & {INDEX, SINGLE}
        suffixes = _SUFFIXES if has_tensors else (*_SUFFIXES, ".bin")
        names = [name for name in sizes if "/" not in name and name.endswith(suffixes)]
        names += tensor_files(repo, folder, sizes.keys()) if has_tensors else []
        if is_guess and not any(name.endswith(_WEIGHTS) for name in names):
            raise CorruptWeights(f"{repo} has no weights.")
        fetch(names + templates, staging)

    whole_key = [repo, commit, "whole", *templates]
    return Source(
        repo,
        folder,
        sizes.keys(),
        key=f"{repo}@{commit}",
        whole=lambda: cache.entry("hub", repo, whole_key, fetch_whole, [repo]),
        part=part,
        tensors=lambda _: download(tensor_files(repo, folder, sizes.keys()))[0].parent,
        is_on_hub=True,
    )


def _list_files(repo: str, revision: str | None, hub_cache: Path | None) -> Listing:
    from huggingface_hub import snapshot_download

    try:
        return _ask_for_files(repo, revision)
    except DownloadFailed as unreachable:
        try:  # another program may have left the model in the Hub's own cache
            snapshot = snapshot_download(
                repo,
                revision=revision,
                cache_dir=hub_cache,
                allow_patterns=list(_SMALL_FILES),
                local_files_only=True,
            )
        except (OSError, ValueError):
            raise unreachable from None
        folder = Path(str(snapshot))
        return folder.name, dict.fromkeys([*os.listdir(folder), *more_templates(folder)])  # noqa: PTH208


def _ask_for_files(repo: str, revision: str | None) -> Listing:
    from huggingface_hub import HfApi

    logger.info("Looking up %s on the Hugging Face Hub", repo)
    ask = partial(HfApi().model_info, repo, revision=revision, files_metadata=True, timeout=60)
    with _hub_errors(repo):
        info = _patiently(ask)
    return str(info.sha), {file.rfilename: file.size for file in info.siblings or ()}


def _patiently(ask: Callable[[], T]) -> T:
    """Wait out a rate limit, which the client does only for files."""
    from .download import MAX_WAIT_SECONDS, RETRY_DELAYS

    for delay in RETRY_DELAYS:
        try:
            return ask()
        except Exception as error:
            refusal = _rate_limit(error)
            if refusal is None or (wait := retry_after(refusal.headers)) > MAX_WAIT_SECONDS:
                raise
        logger.warning("The Hub limits our requests. Trying again in %.0f s.", wait + delay)
        time.sleep(wait + delay)
    return ask()


def _rate_limit(error: BaseException | None) -> Any:
    """The 429 behind an error, which the client may have reported as a file that it lacks."""
    while error:
        if getattr(response := getattr(error, "response", None), "status_code", None) == 429:
            return response
        error = error.__cause__
    return None


class _ShowWaits(logging.Handler):
    """The client waits as the Hub tells it, but says so only in a log that nobody sees."""

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()).startswith("Rate limited."):
            logger.warning("The Hub limits our requests.%s", message.removeprefix("Rate limited."))


_SHOW_WAITS = _ShowWaits()


def _download(
    repo: str,
    commit: str,
    sizes: dict[str, int | None],
    hub_cache: Path | None,
    again: Collection[str] = (),
) -> list[Path]:
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    from .progress import ByteProgress

    missing = [n for n in sizes if not try_to_load_from_cache(repo, n, hub_cache, commit)]
    needed = sum(sizes[name] or 0 for name in missing)
    require_space(hub_cache or Path(constants.HF_HUB_CACHE), needed, f"Downloading {repo}")
    logging.getLogger("huggingface_hub").addHandler(_SHOW_WAITS)
    get = partial(
        hf_hub_download, repo, revision=commit, cache_dir=hub_cache, tqdm_class=ByteProgress
    )

    def is_damaged(name: str) -> bool:
        """The client trusts whatever its cache holds."""
        path = Path(str(get(name)))
        return name in again or sizes[name] not in (None, path.stat().st_size) or looks_zeroed(path)

    with _hub_errors(repo):
        damaged = [name for name in sizes if name not in missing and is_damaged(name)]
        return [Path(str(get(name, force_download=name in damaged))) for name in sizes]


@contextlib.contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    from .download import when

    try:
        yield
    except errors.GatedRepoError:
        raise ModelGated(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then set "
            "HF_TOKEN to an access token of that account."
        ) from None
    except errors.RevisionNotFoundError:
        raise ModelNotFound(f"{repo} has no such revision. Correct `revision`.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ModelNotFound(
            f"{repo!r} is neither a folder here nor a model on the Hub. Check the spelling, or "
            "set HF_TOKEN if it is private."
        ) from None
    except Exception as error:  # the client lets those of its HTTP and Xet libraries through
        if getattr(error, "filename", None) or shortage_behind(error):
            raise
        if (refusal := _rate_limit(error)) is not None:
            raise DownloadFailed(
                f"The Hub limits requests, and refused ours for {repo} (HTTP 429). Try again "
                f"{when(retry_after(refusal.headers))}, or set HF_TOKEN to have a higher limit."
            ) from None
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            raise ModelGated(
                f"The Hub refused access to {repo} (HTTP {status}). Check the name, and set "
                "HF_TOKEN to a token that may read it."
            ) from None
        reason = redact(str(error).strip().partition("\n")[0])[:300]
        raise DownloadFailed(
            f"Cannot download {repo} ({type(error).__name__}: {reason}). Check the network and "
            "try again, or give `model` a local folder."
        ) from None
