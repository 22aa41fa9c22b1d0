"""Objects in S3, Google Cloud Storage and Azure: reading them in ranges, and writing in parts."""

import configparser
import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import obstore
from obstore import exceptions
from obstore.store import from_url

from ...errors import DownloadFailed, InvalidArgument, InvalidConfig, StorageError
from ...system.net import public_url, redact
from .remote_file import READ_TIMEOUT, START_BYTES, FileFacts, RemoteFile, TransientError

_CREDENTIALS = {
    "s3": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, with AWS_REGION, and "
    "for R2 or another host AWS_ENDPOINT_URL.",
    "gs": "Set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`.",
    "az": "Set AZURE_STORAGE_ACCOUNT_NAME, with AZURE_STORAGE_ACCOUNT_KEY or a SAS token.",
}
# The keys of an AWS profile that the library would not read, and the variables that override them.
_PROFILE_KEYS = {
    "aws_access_key_id": ("AWS_ACCESS_KEY_ID",),
    "aws_secret_access_key": ("AWS_ACCESS_KEY_ID",),
    "aws_session_token": ("AWS_ACCESS_KEY_ID",),
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
    "endpoint_url": ("AWS_ENDPOINT_URL", "AWS_ENDPOINT", "AWS_ENDPOINT_URL_S3"),
}
_REFUSALS = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError, FileNotFoundError)
_FAILURES = (exceptions.BaseError, OSError, ValueError)
_CHUNK_BYTES = 1 << 20
_MIN_PART_BYTES = 16 << 20
_MAX_PARTS = 9000  # S3 takes 10,000
_PARTS_AT_ONCE = 4


def _open(url: str, *, retries: int, is_anonymous: bool = False) -> tuple[Any, str]:
    """Return the client of an address's bucket, and the object's name in it."""
    scheme, _, rest = url.partition("://")
    bucket, _, name = rest.partition("/")
    if not (bucket and name) or name.endswith("/") or url != public_url(url):
        raise InvalidConfig(
            f"{public_url(url)} must name one object, with nothing else: {scheme}://BUCKET/FILE. "
            f"{_CREDENTIALS[scheme]}"
        )
    config = _aws_profile() if scheme == "s3" else {}
    if is_anonymous:
        config["skip_signature"] = "true"
    # Only an endpoint that the user has set can be plain HTTP.
    options = {"allow_http": True, "timeout": "1h", "read_timeout": f"{READ_TIMEOUT:g}s"}
    retry = {"max_retries": retries, "retry_timeout": timedelta(minutes=3)}
    keywords: dict[str, Any] = {"config": config, "client_options": options, "retry_config": retry}
    try:
        return from_url(f"{scheme}://{bucket}", **keywords), name
    except _FAILURES as error:
        raise InvalidConfig(
            f"Cannot use {url} ({_reason(error)}). {_CREDENTIALS[scheme]}"
        ) from None


def _aws_profile() -> dict[str, str]:
    """Return what `aws configure` has stored, less what variables set."""
    profile = os.environ.get("AWS_PROFILE", "default")
    files = configparser.RawConfigParser(strict=False)
    paths = [
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
    ]
    try:
        files.read([Path(path).expanduser() for path in paths], encoding="utf-8-sig")
    except (configparser.Error, UnicodeDecodeError):  # whose text would quote a line
        raise InvalidConfig(f"{' or '.join(paths)} is malformed. Run `aws configure`.") from None
    sections = [name for name in (f"profile {profile}", profile) if files.has_section(name)]
    stored = {key: value for name in sections for key, value in files.items(name)}
    return {
        key: stored[key]
        for key, variables in _PROFILE_KEYS.items()
        if key in stored and not os.environ.keys() & variables
    }


def _reason(error: BaseException) -> str:
    return redact(str(error).partition("\n")[0].partition("<?xml")[0])[:300].strip(": ")


def _advice(url: str) -> str:
    return _CREDENTIALS[url.partition("://")[0]]


class BucketFile(RemoteFile):
    """An object, read without credentials if it is public."""

    def __init__(self, url: str, *, is_quick: bool = False) -> None:
        super().__init__(url, is_quick=is_quick)
        self._store, self._name = _open(url, retries=0, is_anonymous=True)
        self.is_public = True

    def describe(self) -> FileFacts:
        if self.is_public:
            with contextlib.suppress(DownloadFailed, TransientError):
                return self._describe()
            # Without credentials, the library asks the cloud for this machine's own.
            self._store, _ = _open(self.url, retries=0)
            self.is_public = False
        return self._describe()

    def _describe(self) -> FileFacts:
        with self._errors():
            result = obstore.get(self._store, self._name, options={"range": (0, START_BYTES)})
            meta = result.meta
            start = bytes(result.bytes())
        return FileFacts.of(start, meta["size"], True, meta["e_tag"], meta["e_tag"])

    def read(
        self, span: tuple[int, int] | None, version: str | None, timeout: float = READ_TIMEOUT
    ) -> Iterator[bytes]:
        assert span, "every bucket takes ranges"
        with self._errors():
            result = obstore.get(self._store, self._name, options={"range": span})
            if result.meta["e_tag"] != version:
                raise self.changed()
            yield from map(bytes, result.stream(_CHUNK_BYTES))

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise self.refused(f"There is no {self.url}. Check the address.") from None
        except _REFUSALS:
            raise self.refused(f"Access to {self.url} is denied. {_advice(self.url)}") from None
        except _FAILURES as error:
            raise TransientError(f"{_reason(error)}. {_advice(self.url)}".rstrip(".")) from None


def check_is_free(url: str, *, overwrite: bool) -> None:
    """Refuse an address that has an object or cannot be reached, before any long work."""
    store, name = _open(url, retries=1)
    try:
        obstore.head(store, name)
    except _REFUSALS:  # a key may be one that can only write
        return
    except _FAILURES as error:
        raise _cannot_write(url, error) from None
    if not overwrite:
        raise InvalidArgument(f"{url} exists. Choose another name, or add --force.")


def upload(url: str, chunks: Iterator[bytes], most_bytes: int) -> None:
    """Write an object in parts. If anything fails, it is not made, and an older one stays."""
    store, name = _open(url, retries=10)
    part_bytes = max(_MIN_PART_BYTES, most_bytes // _MAX_PARTS)
    try:
        obstore.put(
            store,
            name,
            chunks,
            use_multipart=True,
            chunk_size=part_bytes,
            max_concurrency=_PARTS_AT_ONCE,
        )
    except _FAILURES as error:
        raise _cannot_write(url, error) from None


def _cannot_write(url: str, error: BaseException) -> StorageError:
    return StorageError(
        f"Cannot write to {url} ({_reason(error)}). Check that its bucket exists. {_advice(url)}"
    )
