"""Estimating the memory that a deployment needs, and the hardware that has it."""
