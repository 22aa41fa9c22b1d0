"""The folder that keeps downloads and conversions from one start to the next."""

from .disk import free_space, require_space, storage_errors
from .store import Cache, NotCached

__all__ = ["Cache", "NotCached", "free_space", "require_space", "storage_errors"]
