"""Kept for copies of an earlier `predict.py`, which import this name from here."""

from .cog.streaming import send_chunks_as_they_come

__all__ = ["send_chunks_as_they_come"]
