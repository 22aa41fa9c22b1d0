"""Triton's entry point for the CPU engine."""

from cog_llm.engines.openvino.worker.triton_model import TritonPythonModel

__all__ = ["TritonPythonModel"]
