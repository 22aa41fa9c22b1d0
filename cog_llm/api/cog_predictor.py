"""Kept for copies of an earlier `predict.py`, which import these names from here."""

from .cog.predictor import predict, start_model

__all__ = ["predict", "start_model"]
