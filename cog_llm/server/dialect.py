"""What an HTTP dialect gives the server: its routes, and the shapes of its errors and streams."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import CogLLMError
from ..llm import LLM
from ..system.fast_json import ascii_dumps
from .metrics import Metrics

Route = tuple[str, str, Callable[..., Any]]  # the method, the path and a FastAPI handler

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def openai_error(error: CogLLMError) -> dict[str, Any]:
    usual = "invalid_request_error" if error.status < 500 else "server_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


class Dialect(ABC):
    """The shapes are OpenAI's unless a dialect has its own, since most clients expect those."""

    def __init__(self, llm: LLM, metrics: Metrics) -> None:
        self.llm = llm
        self.metrics = metrics

    @abstractmethod
    def routes(self) -> Sequence[Route]: ...

    def error_body(self, error: CogLLMError) -> Any:
        return openai_error(error)

    def frame(self, content: Any) -> bytes:
        """One server-sent event."""
        return b"%s%s\n\n" % (self.frame_head(content), ascii_dumps(content))

    def frame_head(self, content: Any) -> bytes:
        return b"data: "

    def last_frame(self, error: CogLLMError | None) -> bytes:
        return self.frame(self.error_body(error)) if error else b"data: [DONE]\n\n"


class NamedEvents(Dialect):
    """A dialect whose events are named by their `type`, and whose last event says so itself."""

    def frame_head(self, content: Any) -> bytes:
        return b"event: %s\ndata: " % content.get("type", "error").encode()

    def last_frame(self, error: CogLLMError | None) -> bytes:
        return super().last_frame(error) if error else b""
