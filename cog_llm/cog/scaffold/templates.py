"""The config.yaml that a project starts from.

The repository's own cannot serve, since whoever deploys from there may have put a signed URL in it.
"""

EXAMPLE_CONFIG = r"""
# This deployment's settings. All are optional; `cog-llm serve --help` lists the rest.
# A flag (--model) or a variable (COG_LLM_MODEL) overrides this file, and so does COG_WEIGHTS.

# A Hub id, a folder, or a tarball's or a GGUF file's path or URL. The GPU image has no default.
# model: HuggingFaceTB/SmolLM2-360M-Instruct

# A LoRA adapter to merge into it. `model` may also be an adapter, whose base is then fetched.
# lora: ./my-adapter

# openvino or llama.cpp (the CPU), tensorrt-llm, vllm, trtllm-serve, lmdeploy or remote.
# engine: auto

# On the CPU: f16 gives the same greedy text as transformers, int8 is smaller and faster.
# precision: f16

# system_prompt: You are a concise assistant.
# prompt_template: "Question: {prompt}\nAnswer:"
# stop_sequences: ["\nQuestion:"]

# defaults:
#   max_tokens: 512
#   temperature: 0.7

max_concurrency: 64
""".lstrip()
