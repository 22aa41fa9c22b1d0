"""Decides which web pages may use the server.

A browser names the page in `Origin` on every request but a plain GET, and the page cannot change
that header. Other clients send none, and are never refused here.
https://fetch.spec.whatwg.org/#http-cors-protocol
"""

import ipaddress
import re
from collections.abc import Mapping, Sequence

from ..errors import OriginRefused, brief

Headers = Mapping[str, str]

_WEB_ORIGIN = re.compile(r"(?P<scheme>https?)://(?P<address>(?P<host>.+?)(:\d+)?)")
_FROM_A_PROXY = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
_PREFLIGHT_SECONDS = "600"
# What a preflight asks for, and the header that grants it.
_GRANTS = {
    "access-control-request-method": "access-control-allow-methods",
    "access-control-request-headers": "access-control-allow-headers",  # each SDK has its own
    "access-control-request-private-network": "access-control-allow-private-network",
}


def is_preflight(method: str, headers: Headers) -> bool:
    return (
        method == "OPTIONS" and "origin" in headers and "access-control-request-method" in headers
    )


def preflight_grants(headers: Headers) -> dict[str, str]:
    """Return the headers that grant all that a preflight asks for."""
    granted = {given: headers[asked] for asked, given in _GRANTS.items() if asked in headers}
    return granted | {"access-control-max-age": _PREFLIGHT_SECONDS}


class Origins:
    """The rules for a server with these `cors_origins`."""

    def __init__(self, listed: Sequence[str], *, has_key: bool) -> None:
        self._listed = re.compile("|".join(map(_pattern, listed))) if listed else None
        self._has_key = has_key

    def response_headers(self, headers: Headers) -> list[tuple[bytes, bytes]]:
        """Return the CORS headers. Every response needs them, or a page could not read an error."""
        if self._listed is None:
            return []
        if not self._is_listed(headers):
            return [(b"vary", b"origin")]
        return [
            (b"vary", b"origin"),
            (b"access-control-allow-origin", headers["origin"].encode("latin-1")),
            (b"access-control-expose-headers", b"*"),
        ]

    def refusal(self, method: str, headers: Headers) -> OriginRefused | None:
        """Return the error for a request from a page that may not send it."""
        # A GET changes nothing, and the browser hides its answer from other origins.
        if method in ("GET", "HEAD") or "origin" not in headers or self._is_listed(headers):
            return None
        origin = headers["origin"]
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
        origin = headers.get("origin", "")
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
    if page["address"] == headers.get("host", "").lower():
        return True
    # A proxy may have changed Host, but the browser knows where it sent the request.
    if headers.get("sec-fetch-site") == "same-origin":
        return True
    # JSON from another origin follows a preflight, so this proxy grants those itself.
    is_json = headers.get("content-type", "").lower().startswith("application/json")
    return is_json and any(name in headers for name in _FROM_A_PROXY)


def _can_be_rebound(host: str) -> bool:
    """Whether it is a name that its owner can point here, to make pages look like our own."""
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host != "localhost" and not host.endswith(".localhost")
    return False
