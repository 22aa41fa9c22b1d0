"""Asking the Hugging Face Hub for a model's files, through its own client, with our errors."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ...errors import DownloadFailed, ModelGated, ModelNotFound
from ...system.log import logger
from ...system.net import redact
from ...system.rate_limits import retry_after
from ...system.resource_errors import shortage_behind
from ...system.tasks import IMPORTING
from ..cache import require_space
from ..digests import looks_zeroed
from .download import MAX_WAIT_SECONDS, PASSING_STATUSES, RETRY_DELAYS, when
from .versions import CHECK_RETRY_DELAYS, CHECK_SECONDS, briefly

_RETRIES_OF_A_FAULT = 3  # fewer than of a rate limit, which says that it will pass

T = TypeVar("T")
Listing = tuple[str, dict[str, int | None]]  # a commit, and the size of each of its files


def list_files(repo: str, revision: str | None, *, is_patient: bool) -> Listing:
    """Ask for a revision's files: for as long as the Hub says to wait, or for a few seconds."""
    with IMPORTING:
        from huggingface_hub import HfApi

    # The client reads these once, and a start must ask the Hub that its child would download from.
    endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or None
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        raise DownloadFailed(f"HF_HUB_OFFLINE is set. Unset it to download {repo}.")

    def ask() -> Any:
        seconds = 60 if is_patient else CHECK_SECONDS
        info = partial(
            HfApi(endpoint=endpoint).model_info, repo, revision=revision, files_metadata=True
        )
        with _hub_errors(repo):
            return _retrying(partial(info, timeout=seconds), is_patient=is_patient)

    info = ask() if is_patient else briefly(ask)
    return str(info.sha), {file.rfilename: file.size for file in info.siblings or ()}


def _retrying(ask: Callable[[], T], *, is_patient: bool = True) -> T:
    """Wait out a rate limit or a passing fault, which the client does only in part."""
    for attempt, delay in enumerate(RETRY_DELAYS if is_patient else CHECK_RETRY_DELAYS):
        try:
            return ask()
        except Exception as error:
            response = _response_behind(error)
            if response is None or response.status_code not in PASSING_STATUSES:
                raise
            is_limited = response.status_code == 429
            wait = retry_after(response.headers) if is_limited else 0
            if wait > (MAX_WAIT_SECONDS if is_patient else 1):
                raise
            if not is_limited and attempt == _RETRIES_OF_A_FAULT:
                raise
        if is_patient:
            cause = "limits our requests" if is_limited else f"answered {response.status_code}"
            logger.warning("The Hub %s. Trying again in %.0f s.", cause, wait + delay)
        time.sleep(wait + delay)
    return ask()


def _response_behind(error: BaseException | None) -> Any:
    """Find the Hub's answer behind an error, which may call it a file that the client lacks."""
    while error:
        response = getattr(error, "response", None)
        if response is not None:
            return response
        error = error.__cause__
    return None


class _ShowWaits(logging.Handler):
    """The client waits as the Hub tells it, but says so only in a log that nobody sees."""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if message.startswith("Rate limited."):
            logger.warning("The Hub limits our requests.%s", message.removeprefix("Rate limited."))


_SHOW_WAITS = _ShowWaits()


def download_files(
    repo: str,
    commit: str,
    sizes: dict[str, int | None],
    hub_cache: Path | None,
    again: Collection[str] = (),
) -> list[Path]:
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
        """The client trusts whatever its cache holds."""
        path = Path(str(get(name)))
        return name in again or sizes[name] not in (None, path.stat().st_size) or looks_zeroed(path)

    with _hub_errors(repo):
        damaged = [name for name in sizes if name not in missing and is_damaged(name)]
        return [
            Path(str(_retrying(partial(get, name, force_download=name in damaged))))
            for name in sizes
        ]


@contextlib.contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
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
