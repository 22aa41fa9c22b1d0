"""Model handlers for Apache Beam's `RunInference`. They need the extra `cog-llm[beam]`."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from ..errors import BeamNotInstalled

if TYPE_CHECKING:
    from .handlers import ChatModelHandler, CompletionModelHandler, SplitErrors

__all__ = ["ChatModelHandler", "CompletionModelHandler", "SplitErrors"]

if importlib.util.find_spec("apache_beam") is None:
    raise BeamNotInstalled(
        "cog_llm.beam needs Apache Beam. Install cog-llm with its `beam` extra: in its folder, "
        "run `pip install '.[beam]'`."
    )


def __getattr__(name: str) -> Any:
    # On first use, since the engine's host imports this package too and has no use for Beam.
    if name in __all__:
        return getattr(importlib.import_module(".handlers", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
