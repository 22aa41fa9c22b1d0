"""Keeping an engine's servers running, and routing requests among them."""
