"""Which web pages may use the server.

A browser names the page in `Origin` on every request but a plain GET, and the page cannot change
that header. Other clients send none, and are never refused here.
https://fetch.spec.whatwg.org/#http-cors-protocol
"""

import ipaddress
import re
from collections.abc import Mapping, Sequence

from ..errors import OriginRefused, brief

Headers = Mapping[bytes, bytes]

_WEB_ORIGIN = re.compile(r"(?P<scheme>https?)://(?P<address>(?P<host>.+?)(:\d+)?)")
_FROM_A_PROXY = (b"forwarded", b"via", b"x-forwarded-for", b"x-forwarded-host", b"x-real-ip")
_PREFLIGHT_SECONDS = b"600"
# What a preflight asks for, and the header that grants it.
_GRANTS = {
    b"access-control-request-method": b"access-control-allow-methods",
    b"access-control-request-headers": b"access-control-allow-headers",  # each SDK has its own
    b"access-control-request-private-network": b"access-control-allow-private-network",
}


def is_preflight(method: str, headers: Headers) -> bool:
    return (
        method == "OPTIONS" and b"origin" in headers and b"access-control-request-method" in headers
    )


def preflight_grants(headers: Headers) -> dict[str, str]:
    granted = {given: headers[asked] for asked, given in _GRANTS.items() if asked in headers}
    granted[b"access-control-max-age"] = _PREFLIGHT_SECONDS
    return {name.decode(): value.decode("latin-1") for name, value in granted.items()}


class Origins:
    def __init__(self, listed: Sequence[str], *, has_key: bool) -> None:
        self._listed = re.compile("|".join(map(_pattern, listed))) if listed else None
        self._has_key = has_key

    def response_headers(self, headers: Headers) -> list[tuple[bytes, bytes]]:
        """For every response, or the page could not read an error."""
        if self._listed is None:
            return []
        if not self._is_listed(headers):
            return [(b"vary", b"origin")]
        return [
            (b"vary", b"origin"),
            (b"access-control-allow-origin", headers[b"origin"]),
            (b"access-control-expose-headers", b"*"),
        ]

    def refusal(self, method: str, headers: Headers) -> OriginRefused | None:
        # A GET changes nothing, and the browser hides its answer from other origins.
        if method in ("GET", "HEAD") or b"origin" not in headers or self._is_listed(headers):
            return None
        origin = headers[b"origin"].decode("latin-1")
        if not is_preflight(method, headers) and (self._has_key or _is_trusted(origin, headers)):
            return None
        if origin == "null":
            return OriginRefused(
                "A file or a sandboxed frame may not use this server. Serve the page over HTTP, "
                "and add its origin to cors_origins."
            )
        return OriginRefused(
            f"Pages at {brief(origin, 120)} may not use this server. If they should, add that "
            "origin to cors_origins."
        )

    def _is_listed(self, headers: Headers) -> bool:
        origin = headers.get(b"origin", b"").decode("latin-1")
        return bool(origin and self._listed and self._listed.fullmatch(origin))


def _pattern(listed: str) -> str:
    if listed == "*":
        return "[!-~]+"
    return re.escape(listed).replace(r"//\*", r"//[a-z0-9_.-]+").replace(r":\*", r"(:[0-9]+)?")


def _is_trusted(origin: str, headers: Headers) -> bool:
    """Whether the page is ours, or something other than we has vouched for it."""
    page = _WEB_ORIGIN.fullmatch(origin.lower())
    if not page:
        return "://" in origin  # an extension or a desktop app, which the user has installed
    if page["scheme"] == "http" and _can_be_rebound(page["host"]):
        return False
    if page["address"] == headers.get(b"host", b"").decode("latin-1").lower():
        return True
    # A proxy may have changed Host, but the browser knows where it sent the request.
    if headers.get(b"sec-fetch-site") == b"same-origin":
        return True
    # JSON from another origin follows a preflight, so this proxy grants those itself.
    is_json = headers.get(b"content-type", b"").lower().startswith(b"application/json")
    return is_json and any(name in headers for name in _FROM_A_PROXY)


def _can_be_rebound(host: str) -> bool:
    """A name's owner can point it at this machine, and its pages then look like our own."""
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host != "localhost" and not host.endswith(".localhost")
    return False
