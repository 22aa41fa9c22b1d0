"""Addresses: what is loopback, what is free, and what of a URL is safe to show."""

import ipaddress
import re
import socket

from ..errors import InvalidArgument, brief

LOOPBACK = "127.0.0.1"

_SCHEME = re.compile(r"[^/?#]*://")
# Up to the @, since a password that was not escaped may hold any of / ? #. Digits are a port.
_PASSWORD = re.compile(r"\A(\w+:/+|)[^/:@?#\[]+:(?!//|\d+(?:[/?#]|\Z))[^@]*@")
_QUERY = re.compile(r"\?[\w.%-]+=.*", re.DOTALL)
_URL_IN_TEXT = re.compile(r"(\bhttps?://)(?:[^/\s@]*@)?([^\s?#]*)(?:[?#][^\s\"]*)?", re.I)
_QUERY_IN_TEXT = re.compile(r"(?<=[\w/])\?[\w.%-]+=[^\s\"']*")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def listen(host: str, port: int) -> socket.socket:
    """Open a listening socket, or raise a coded error that names the flags to change."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host.strip("[]"), port), family=family, backlog=2048)
    except (OSError, OverflowError, TypeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise InvalidArgument(
            f"Cannot listen on {brief(host)}, port {port}: {reason}. Change --host or --port."
        ) from None


def url_of(listener: socket.socket) -> str:
    """Return the URL at which a client on this machine reaches a listening socket."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_in_bucket(address: str) -> bool:
    return address.startswith(("s3://", "gs://", "az://"))


def is_remote(address: str) -> bool:
    """Say whether this is the address of a file on a web server or in a bucket."""
    return address.lower().startswith(("http://", "https://")) or is_in_bucket(address)


def public_url(url: str) -> str:
    """Return a URL without its password and its query, where signatures go.

    Its scheme may have been forgotten. An ordinary path stays as it is.
    """
    url = _PASSWORD.sub(r"\1", url)
    if _SCHEME.match(url):
        return re.sub(r"://[^/]*@", "://", re.split(r"[?#]", url)[0])
    return _QUERY.sub("", url)


def redact(text: str) -> str:
    """Remove the password and the query of every URL in a text, such as a library's message."""
    return _QUERY_IN_TEXT.sub("", _URL_IN_TEXT.sub(r"\1\2", text))
