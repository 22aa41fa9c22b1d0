"""Giving a code to whatever the web framework raises."""

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ... import errors
from ...system.log import logger
from .bodies import invalid_field


def coded(cause: Exception) -> errors.CogLLMError:
    if isinstance(cause, errors.CogLLMError):
        return cause
    if isinstance(cause, RequestValidationError):
        problem = cause.errors()[0]
        if problem["type"] != "json_invalid" and (place := problem["loc"][1:]):
            return invalid_field(place[0], problem["msg"])
        return errors.InvalidArgument(
            "The body must be a JSON object, sent with `Content-Type: application/json`."
        )
    if not isinstance(cause, HTTPException):
        logger.error("A request failed unexpectedly.", exc_info=cause)
        return errors.InternalError("The server failed. Its log has the details.")
    if isinstance(cause.__cause__, errors.CogLLMError):  # raised while FastAPI read the body
        return cause.__cause__
    if cause.status_code not in (404, 405):
        return errors.InvalidArgument(
            "The body cannot be read. Send JSON in UTF-8, without deep nesting or huge numbers."
        )
    error = errors.UnknownRoute(
        "Use POST /v1/chat/completions, POST /v1/completions, GET /v1/models or PUT /generate. A "
        "client's base URL ends in /v1."
    )
    error.status = cause.status_code
    return error
