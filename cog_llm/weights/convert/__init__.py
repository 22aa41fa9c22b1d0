"""Safetensors checkpoints to OpenVINO graphs, with numpy alone."""
