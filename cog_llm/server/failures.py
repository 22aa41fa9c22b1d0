"""Giving a code to whatever the web framework raises."""

from starlette.exceptions import HTTPException

from .. import errors
from ..system.log import logger
from ..system.resource_errors import is_own_shortage


def coded(cause: Exception) -> errors.CogLLMError:
    if isinstance(cause, errors.CogLLMError):
        return cause
    if is_own_shortage(cause):
        logger.error("A request failed: %r", cause)
        return errors.EngineUnavailable("The server is short of memory or descriptors. Try again.")
    if not (isinstance(cause, HTTPException) and cause.status_code in (404, 405)):
        logger.error("A request failed unexpectedly.", exc_info=cause)
        return errors.InternalError("The server failed. Its log has the details.")
    error = errors.UnknownRoute(
        "Use POST /v1/chat/completions, /v1/completions, /v1/responses, /v1/messages, /tokenize or "
        "/detokenize, GET /v1/models or PUT /generate. A client's base URL ends in /v1, but that "
        "of Anthropic's SDKs does not."
    )
    error.status = cause.status_code
    return error
