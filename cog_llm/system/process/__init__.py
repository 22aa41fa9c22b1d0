"""Child processes that cannot outlive us, and the private folders they run in."""

from .child import Child
from .run_folder import RunFolder

__all__ = ["Child", "RunFolder"]
