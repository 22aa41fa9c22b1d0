"""What an HTTP dialect gives the server: its routes, and the shapes of its errors and streams."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from ...errors import CogLLMError
from ...llm import LLM
from .metrics import Metrics

Route = tuple[str, str, Callable[..., Any]]  # the method, the path and a FastAPI handler

# As ASCII, so that no client can mistake a character of the text for the end of a line.
encode = json.JSONEncoder(separators=(",", ":")).encode

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class Dialect(ABC):
    """The shapes are OpenAI's unless a dialect has its own, since most clients expect those."""

    def __init__(self, llm: LLM, metrics: Metrics) -> None:
        self.llm, self.metrics = llm, metrics

    @abstractmethod
    def routes(self) -> Sequence[Route]: ...

    def error_body(self, error: CogLLMError) -> Any:
        usual = "invalid_request_error" if error.status < 500 else "server_error"
        kind = _ERROR_TYPES.get(error.status, usual)
        return {
            "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
        }

    def frame(self, content: Any) -> str:
        """One server-sent event."""
        return f"data: {encode(content)}\n\n"

    def last_frame(self, error: CogLLMError | None) -> str:
        return self.frame(self.error_body(error)) if error else "data: [DONE]\n\n"
