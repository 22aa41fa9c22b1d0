"""A deployment's settings, and where they come from."""

from .load import load_settings
from .settings import DEFAULT_MODEL, Settings

__all__ = ["DEFAULT_MODEL", "Settings", "load_settings"]
