"""Serves the chat page's files."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import APIRouter, Response

STATIC = Path(__file__).with_name("static")

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{what} 'none'" for what in ("base-uri", "form-action", "frame-ancestors")),
    # With these, the browser refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}

# By their paths. They hold nothing that the API key protects.
FILES = {
    "/" if file.name == "index.html" else f"/static/{file.name}": file
    for file in sorted(STATIC.glob("*"))
    if file.suffix in _TYPES
}


def _handler(file: Path) -> Callable[[], Awaitable[Response]]:
    content = file.read_bytes()

    async def send_file() -> Response:
        return Response(content, headers=_HEADERS, media_type=_TYPES[file.suffix])

    return send_file


router = APIRouter(include_in_schema=False)
for path, file in FILES.items():
    router.add_api_route(path, _handler(file))
