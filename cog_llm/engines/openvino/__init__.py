"""The CPU engine: OpenVINO GenAI's continuous batching, as a Triton Python-backend model."""
