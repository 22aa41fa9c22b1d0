"""Asking the Hugging Face Hub for a model's files, through its own client, with our errors."""

import contextlib
import logging
import os
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

from ...errors import DownloadFailed, ModelGated, ModelNotFound
from ...system.log import logger
from ...system.net import redact
from ...system.rate_limits import retry_after
from ...system.resource_errors import shortage_behind
from ...system.tasks import IMPORTING
from ..cache import require_space
from ..cache.checksums import looks_zeroed
from .retry import (
    CHECK_SECONDS,
    TRANSIENT_STATUSES,
    Retry,
    when_to_retry,
    with_deadline,
    with_retries,
)

_FILES_AT_ONCE = 4

Sizes = dict[str, int | None]  # None for a file that was found in the Hub's own cache


def list_files(repo: str, revision: str | None, *, is_quick: bool) -> tuple[str, Sizes]:
    """Return a revision's commit and files. With `is_quick`, give up after a few seconds."""
    with IMPORTING:
        from huggingface_hub import HfApi

    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        raise DownloadFailed(f"HF_HUB_OFFLINE is set. Unset it to download {repo}.")

    def attempt() -> Any:
        timeout = CHECK_SECONDS if is_quick else 60
        api = HfApi(endpoint=_endpoint())
        return api.model_info(repo, revision=revision, files_metadata=True, timeout=timeout)

    def ask() -> Any:
        with _hub_errors(repo):
            return with_retries(attempt, _classify, is_quick=is_quick)

    info = with_deadline(ask) if is_quick else ask()
    return str(info.sha), {file.rfilename: file.size for file in info.siblings or ()}


def needs_token(repo: str) -> bool:
    """Say whether the model is gated or private, so that only an account can download it."""
    from huggingface_hub import HfApi

    with _hub_errors(repo):
        info = HfApi(endpoint=_endpoint()).model_info(repo, timeout=60)
    return bool(info.gated or info.private)


def file_size(repo: str, commit: str, name: str) -> int:
    """Ask for a file's size, which a mirror's listing may leave out."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    with _hub_errors(repo):
        url = hf_hub_url(repo, name, revision=commit, endpoint=_endpoint())
        return get_hf_file_metadata(url).size or 0


@contextlib.contextmanager
def open_file(repo: str, commit: str, name: str) -> Iterator[IO[bytes]]:
    """Yield a stream of one of a model's files, of which only what is read is downloaded."""
    from huggingface_hub import get_session, get_token, hf_hub_url, hf_raise_for_status

    from .hashing_reader import HashingReader

    url = hf_hub_url(repo, name, revision=commit, endpoint=_endpoint())
    token = get_token()
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    request = get_session().stream("GET", url, headers=headers, timeout=60, follow_redirects=True)
    with _hub_errors(repo), request as response:
        hf_raise_for_status(response)
        with HashingReader(response.iter_bytes(1 << 20)) as stream:
            yield cast("IO[bytes]", stream)


def _endpoint() -> str | None:
    # The client reads this once, and a start must ask the Hub that its child would download from.
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or None


def _classify(error: Exception) -> Retry | None:
    """Say whether to retry after an error. The client itself retries only some requests."""
    response = _response_behind(error)
    if response is None or response.status_code not in TRANSIENT_STATUSES:
        return None
    if response.status_code == 429:
        return Retry("The Hub limits our requests", retry_after(response.headers))
    # Fewer than for a rate limit, which says that it will pass.
    return Retry(f"The Hub answered {response.status_code}", max_retries=3)


def _response_behind(error: BaseException | None) -> Any:
    """Find the Hub's answer behind an error, which may call it a file that the client lacks."""
    while error:
        response = getattr(error, "response", None)
        if response is not None:
            return response
        error = error.__cause__
    return None


class _ShowWaits(logging.Handler):
    """Repeats in our log that the client is waiting out a rate limit, which it logs unseen."""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if message.startswith("Rate limited."):
            logger.warning("The Hub limits our requests.%s", message.removeprefix("Rate limited."))


_SHOW_WAITS = _ShowWaits()


def download_files(
    repo: str, commit: str, sizes: Sizes, hub_cache: Path | None, again: Collection[str] = ()
) -> Iterator[Path]:
    """Start the downloads, and yield the files' paths in the Hub's cache, in order, as they end.

    Those in `again` are downloaded anew.
    """
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    from ..progress import ByteProgress

    missing = [n for n in sizes if not try_to_load_from_cache(repo, n, hub_cache, commit)]
    needed = sum(sizes[name] or 0 for name in missing)
    require_space(hub_cache or Path(constants.HF_HUB_CACHE), needed, f"Downloading {repo}")
    logging.getLogger("huggingface_hub").addHandler(_SHOW_WAITS)
    get = partial(
        hf_hub_download, repo, revision=commit, cache_dir=hub_cache, tqdm_class=ByteProgress
    )

    def is_damaged(name: str) -> bool:
        """Check a cached file, which the client would trust whatever it holds."""
        path = Path(str(get(name)))
        return name in again or sizes[name] not in (None, path.stat().st_size) or looks_zeroed(path)

    def download(name: str) -> Path:
        with _hub_errors(repo):
            is_forced = name not in missing and is_damaged(name)
            attempt = partial(get, name, force_download=is_forced)
            return Path(str(with_retries(attempt, _classify)))

    pool = ThreadPoolExecutor(_FILES_AT_ONCE)
    paths = pool.map(download, sizes)
    pool.shutdown(wait=False)
    return paths


@contextlib.contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    """Turn the client's errors into coded ones."""
    from huggingface_hub import errors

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
        refusal = _response_behind(error)
        if refusal is not None and refusal.status_code == 429:
            when = when_to_retry(retry_after(refusal.headers))
            raise DownloadFailed(
                f"The Hub limits requests, and refused ours for {repo} (HTTP 429). Try again "
                f"{when}, or set HF_TOKEN to have a higher limit."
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
