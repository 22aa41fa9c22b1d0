"""Serve a language model as a Cog/Replicate container, or from Python."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import CogLLMError, EngineError, TritonError, UserError

if TYPE_CHECKING:
    from .llm import LLM
    from .request.results import Completion
    from .runtime.streams import Stream

__version__ = "0.1.0"
__all__ = ["LLM", "CogLLMError", "Completion", "EngineError", "Stream", "TritonError", "UserError"]

# Imported on first use, since the engine's worker imports this package too and needs none of them.
_LAZY = {"LLM": ".llm", "Completion": ".request.results", "Stream": ".runtime.streams"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name], __name__), name)
