"""The `engine_args` that cog-vllm's tarballs bring, as far as weights may set them.

A flag can make vLLM run code or open any path, so only those listed here pass.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from ...errors import InvalidPredictorConfig, brief
from ...system.log import logger
from ...weights.cog_vllm import NAME
from .launching import normalised

# Each takes a number, a switch or a plain word.
_HARMLESS = frozenset(
    {"dtype", "quantization", "kv_cache_dtype", "calculate_kv_scales", "seed", "max_logprobs"}
    | {"max_model_len", "max_num_seqs", "max_num_batched_tokens", "block_size", "cpu_offload_gb"}
    | {"tensor_parallel_size", "pipeline_parallel_size", "gpu_memory_utilization"}
    | {"enforce_eager", "enable_prefix_caching", "enable_chunked_prefill", "disable_log_stats"}
    | {"disable_custom_all_reduce", "disable_sliding_window", "max_parallel_loading_workers"}
    | {"rope_theta"}
)
# Other values of these name a class to import, or load other weights than the tarball's.
_HARMLESS_VALUES: dict[str, tuple[object, ...]] = {
    "trust_remote_code": (False,),
    "enable_lora": (False,),
    "skip_tokenizer_init": (False,),
    "load_format": ("auto", "safetensors"),
    "tokenizer_mode": ("auto", "slow", "mistral"),
    "distributed_executor_backend": ("mp", "ray"),
}
# Arguments of the vLLM in cog-vllm that later ones lack, none of which changed the text.
_RETIRED = frozenset(
    {"model", "served_model_name", "disable_log_requests", "engine_use_ray", "worker_use_ray"}
    | {"use_v2_block_manager", "swap_space", "num_lookahead_slots", "preemption_mode", "device"}
    | {"max_seq_len_to_capture", "max_context_len_to_capture", "scheduler_delay_factor"}
    | {"guided_decoding_backend", "tokenizer_pool_size", "tokenizer_pool_type"}
)
ROPE_ARGS = ("rope_scaling", "rope_theta")  # which vLLM now takes in hf_overrides
_WORD = re.compile(r"\w[\w.+-]*|-1", re.ASCII)


def packed_args(
    packed: Mapping[str, Any], own: Collection[str], aliases: Mapping[str, str]
) -> dict[str, Any]:
    """Return a tarball's arguments in vLLM's present form, less the deployment's `own`."""
    args = normalised({key: value for key, value in packed.items() if value is not None}, aliases)
    retired = sorted(args.keys() & _RETIRED)
    if retired:
        logger.warning("%s: no longer needed: %s.", NAME, ", ".join(retired))
    args = {key: value for key, value in args.items() if key not in (*retired, *own)}
    refused = [brief(key) for key, value in args.items() if not _is_harmless(key, value)]
    if refused:
        raise InvalidPredictorConfig(
            f"The engine_args of {NAME} set {', '.join(refused)}, which weights may not. If you "
            "trust these weights, set the same in the engine_args of config.yaml. To do without, "
            "give another value there."
        )
    overrides = {key: args.pop(key) for key in ROPE_ARGS if key in args}
    if overrides:
        args["hf_overrides"] = overrides
    return args


def _is_harmless(key: str, value: object) -> bool:
    if key == "rope_scaling":
        return isinstance(value, dict)
    if key in _HARMLESS:
        return isinstance(value, int | float | str) and bool(_WORD.fullmatch(str(value)))
    return value in _HARMLESS_VALUES.get(key, ())
