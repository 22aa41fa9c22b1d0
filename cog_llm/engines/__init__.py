"""Engines take token ids and stream token ids. One supervisor runs them all."""
