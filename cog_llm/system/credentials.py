"""Recognising the secrets in URLs and settings."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from urllib.parse import parse_qsl

from .net import public_url, redact

Query = Sequence[tuple[str, str]]

_SIGNATURE = re.compile(r"(x-\w+-)?signature|sig", re.I)
# What S3, Google Cloud Storage, Azure, CloudFront and Alibaba put beside a signature.
_WITH_A_SIGNATURE = re.compile(
    r"x-(amz|goog|oss)-.*|expires|policy|key-pair-id|(aws|oss)accesskeyid|googleaccessid"
    r"|s[eiptvrs]|s[pr][rt]|sk[a-z]+",
    re.I,
)
_CREDENTIAL = re.compile(
    r"(.*[-_.])?(key|sig|pwd|pass|auth|jwt|hmac)"
    r"|.*(token|secret|passw(or)?d|signature|authorization|credentials?)"
    r"|.*(api|access|private|secret)key",
    re.I,
)
_EXPIRY = re.compile(r"exp|expir(es|y|ation)([-_]?(at|in))?", re.I)
# Names that end like a secret's, and hold a part of a prompt or a cache's label.
_NO_SECRET = re.compile(r"(.*[-_.])?((bos|eos|pad|unk|stop|start|end|first)_token|cache_key)", re.I)
_URL = re.compile(r"\s*\w+://")
_KNOWN_TOKEN = re.compile(r"\b(hf_|r8_|sk-)[\w-]{20,}")
_SHORTEST_SECRET = 8  # a shorter value would be found in ordinary text


def is_secret_name(name: str) -> bool:
    """Say whether a parameter, a header or a flag of this name holds a secret."""
    return bool(_CREDENTIAL.fullmatch(name)) and not _NO_SECRET.fullmatch(name)


def is_credential(name: str) -> bool:
    """Say whether a URL's parameter of this name grants access, or says for how long."""
    return is_secret_name(name) or bool(_EXPIRY.fullmatch(name))


def without_signature(query: Query) -> list[tuple[str, str]]:
    """Return the parameters that stay the same when a URL is signed again."""
    if not any(_SIGNATURE.fullmatch(name) for name, _ in query):
        return list(query)
    return [
        (name, value)
        for name, value in query
        if not (_SIGNATURE.fullmatch(name) or _WITH_A_SIGNATURE.fullmatch(name))
    ]


def has_password(url: str) -> bool:
    """Say whether the URL has a user name or a password before its host."""
    return url.partition("?")[0].count("@") > public_url(url).count("@")


def is_signed(url: str) -> bool:
    """Say whether the URL's query holds a signature, a token or a key."""
    return any(is_secret_name(name) for name, _ in parse_qsl(url.partition("?")[2]))


def secrets_in(value: object, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield the name and the value of each secret in nested options or variables."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from secrets_in(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from secrets_in(item, name)
    elif isinstance(value, str) and value.lower() not in ("", "true", "false"):
        urls = [url for url in (value, *value.split()) if _URL.match(url)]
        is_secret_url = any(has_password(url) or is_signed(url) for url in urls)
        if is_secret_name(name) or is_secret_url or _KNOWN_TOKEN.search(value):
            yield name, value


def scrubbed(text: str, secrets: Iterable[str]) -> str:
    """Return another program's words without these secrets, nor those of any URL."""
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "<secret>")
    return redact(text)
