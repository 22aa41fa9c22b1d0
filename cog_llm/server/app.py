"""The web app: some dialects' routes behind one key, one set of limits and one set of metrics."""

from collections.abc import Sequence

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp

from .. import __version__
from ..errors import CogLLMError
from ..llm import LLM
from .dialect import Dialect
from .failures import coded
from .guard import Guard, Keyless
from .metrics import Metrics
from .monitoring import Monitoring
from .shortcut import Shortcut
from .streaming import Json

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


def build_app(llm: LLM, dialects: Sequence[type[Dialect]]) -> ASGIApp:
    """Every route but /metrics and the keyless ones answers 503 until the model has started."""
    # The interactive pages would load scripts from other hosts.
    app = FastAPI(title="cog-llm", version=__version__, docs_url=None, redoc_url=None)
    metrics = Metrics(llm)
    by_path = {}
    monitoring = Monitoring(llm, metrics)
    for dialect in [*(kind(llm, metrics) for kind in dialects), monitoring]:
        for method, path, handler in dialect.routes():
            is_api = not isinstance(dialect, Keyless)
            app.add_api_route(path, handler, methods=[method], include_in_schema=is_api)
            by_path[path] = dialect

    def refuse(cause: Exception, path: str) -> Response:
        error = coded(cause)
        headers = {**_HEADERS.get(error.status, {}), **(getattr(cause, "headers", None) or {})}
        return Json(by_path.get(path, monitoring).error_body(error), error.status, headers)

    async def on_failure(request: Request, cause: Exception) -> Response:
        return refuse(cause, request.scope["path"])

    for kind in (CogLLMError, HTTPException, Exception):
        app.add_exception_handler(kind, on_failure)
    keyless = [path for path, dialect in by_path.items() if isinstance(dialect, Keyless)]
    return Guard(Shortcut(app, refuse), llm.settings, keyless, metrics, refuse)
