"""The check that the loader makes of an export's files."""

from .cache.checksums import looks_zeroed

__all__ = ["looks_zeroed"]
