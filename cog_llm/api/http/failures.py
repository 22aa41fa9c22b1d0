"""Our errors in OpenAI's shape, with the status that makes a client do the right thing."""

from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ... import errors
from ...system.log import logger

RULER_PATH = "/generate"

_STATUSES: tuple[tuple[type[Exception], int], ...] = (
    (errors.Unauthorized, 401),
    (errors.ModelNotFound, 404),
    (errors.EngineKeyRejected, 502),  # the deployer's fault, not the caller's
    (errors.UserError, 400),
    (errors.KVCacheTooSmall, 400),
    (errors.QueueFull, 429),
    (errors.RemoteRateLimited, 429),
    (errors.UpstreamTimeout, 504),
    (errors.UpstreamError, 502),
    (errors.SchemaViolated, 502),
    (errors.InternalError, 500),
    (errors.EngineError, 503),
)
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


class Failure:
    def __init__(self, cause: Exception) -> None:
        self.error = _coded(cause)
        self.status = next(status for kind, status in _STATUSES if isinstance(self.error, kind))
        self.headers = dict(_HEADERS.get(self.status, {}))
        if isinstance(cause, HTTPException):
            self.status = cause.status_code
            self.headers |= cause.headers or {}

    def body(self, path: str = "") -> Any:
        # RULER's client breaks on anything but a list.
        if path == RULER_PATH:
            return [str(self.error)]
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "error": {
                "message": str(self.error),
                "type": _TYPES.get(self.status, kind),
                "param": self.error.param,
                "code": self.error.code,
            }
        }


def _coded(cause: Exception) -> errors.CogLLMError:
    if isinstance(cause, errors.CogLLMError):
        return cause
    if isinstance(cause, RequestValidationError):
        return _invalid_body(cause.errors()[0])
    if isinstance(cause, HTTPException):
        if cause.status_code in (404, 405):
            return errors.UnknownRoute(
                "Use POST /v1/chat/completions, POST /v1/completions, GET /v1/models or "
                "PUT /generate. A client's base URL ends in /v1."
            )
        return errors.find_error(cause.detail) or errors.InvalidArgument(
            "The body cannot be read. Send JSON in UTF-8, without deep nesting or huge numbers."
        )
    logger.error("A request failed unexpectedly.", exc_info=cause)
    return errors.InternalError("The server failed. Its log has the details.")


def _invalid_body(problem: dict[str, Any]) -> errors.InvalidArgument:
    place = problem["loc"][1:]
    if problem["type"] == "json_invalid" or not place:
        return errors.InvalidArgument(
            "The body must be a JSON object, sent with `Content-Type: application/json`."
        )
    return errors.InvalidArgument(f"{place[0]}: {problem['msg']}.", str(place[0]))
