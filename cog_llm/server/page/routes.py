"""Serving the page's files."""

from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from starlette.responses import Response

from ..dialect import Route
from ..guard import Keyless

STATIC = Path(__file__).with_name("static")

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_TYPES[".svg"] = "image/svg+xml"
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


class ChatPage(Keyless):
    def routes(self) -> Sequence[Route]:
        return [
            ("GET", "/" if file.name == "index.html" else f"/static/{file.name}", _handler(file))
            for file in sorted(STATIC.glob("*"))
            if file.suffix in _TYPES
        ]


def _handler(file: Path) -> Callable[[], Awaitable[Response]]:
    content = file.read_bytes()

    async def send_file() -> Response:
        return Response(content, headers=_HEADERS, media_type=_TYPES[file.suffix])

    return send_file
