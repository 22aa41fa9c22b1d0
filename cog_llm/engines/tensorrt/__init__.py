"""TensorRT-LLM engines, through Triton's `tensorrtllm` backend."""
