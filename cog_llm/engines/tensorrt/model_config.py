"""The `tensorrt_llm` model's config.pbtxt, from our template and `engine_args`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...config import values
from ...errors import UnexpectedEngineArg
from ..args import read_engine_args
from ..triton.repository import parameter_lines, render_config

GRAMMAR_FILE = "xgrammar_tokenizer_info.json"


def _items(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return str(value).strip("[] ").split(",")


def _numbers(value: Any) -> str:
    """Read a list of whole numbers, which the backend takes as `1,2`."""
    return ",".join(str(_COUNT(item)) for item in _items(value))


def _lists(value: Any, separator: str) -> list[Any]:
    """Return the lists in a list of them, or in the backend's own text for one."""
    if not isinstance(value, list | tuple):
        return re.split(separator, str(value).strip("{}[] "))
    is_nested = any(isinstance(item, list | tuple) for item in value)
    return list(value) if is_nested else [value]


def _devices(value: Any) -> str:
    """Read the GPUs of each instance, which the backend takes as `0,1;2,3`."""
    return ";".join(map(_numbers, _lists(value, ";")))


def _tree(value: Any) -> str:
    """Read the paths of a tree of draft tokens, which the backend takes as `{0}, {0, 1}`."""
    return ", ".join(f"{{{_numbers(path)}}}" for path in _lists(value, r"[}\]]\s*,\s*[{\[]"))


def _batching(value: Any) -> str:
    return str(values.choice("inflight_fused_batching", "inflight_batching")(value))


_COUNT = values.number(int, 0, 2**63 - 1)
_SHARE = values.number(float, 0, 1)
# The backend takes a value that it cannot parse for one that is missing, so check them here.
_ARGS: dict[str, values.Reader] = {
    "triton_max_batch_size": values.number(int, 1, 2**31 - 1),
    "batching_strategy": _batching,
    "batch_scheduler_policy": values.choice("guaranteed_no_evict", "max_utilization"),
    **dict.fromkeys(
        (
            *("max_queue_delay_microseconds", "max_queue_size", "max_beam_width"),
            *("max_tokens_in_paged_kv_cache", "kv_cache_host_memory_bytes", "sink_token_length"),
            *("cancellation_check_period_ms", "stats_check_period_ms", "recv_poll_period_ms"),
            *("iter_stats_max_iterations", "request_stats_max_iterations", "cuda_graph_cache_size"),
            *("lookahead_window_size", "lookahead_ngram_size", "lookahead_verification_set_size"),
        ),
        _COUNT,
    ),
    **dict.fromkeys(
        ("kv_cache_free_gpu_mem_fraction", "cross_kv_cache_fraction", "gpu_weights_percent"),
        _SHARE,
    ),
    **dict.fromkeys(
        (
            *("enable_chunked_context", "enable_kv_cache_reuse", "kv_cache_onboard_blocks"),
            *("normalize_log_probs", "multi_block_mode", "cuda_graph_mode"),
            "enable_context_fmha_fp32_acc",
        ),
        values.flag,
    ),
    "max_attention_window_size": _numbers,
    "gpu_device_ids": _devices,
    "medusa_choices": _tree,
    "eagle_choices": _tree,
    "decoding_mode": values.choice(
        *("top_k", "top_p", "top_k_top_p", "beam_search"),
        *("medusa", "redrafter", "lookahead", "eagle"),
    ),
    "xgrammar_tokenizer_info_path": values.name,
}
_TEMPLATE_DEFAULTS = {"max_queue_delay_microseconds": 0, "max_queue_size": 0}


def read_args(given: Mapping[str, Any]) -> dict[str, Any]:
    """Check `engine_args`, and return them in the forms that the backend reads."""
    for key, value in given.items():
        if key.startswith("lora_") and value is not None:
            raise UnexpectedEngineArg(
                f"{key} would do nothing, since no request gives TensorRT-LLM an adapter. Merge it "
                "with `cog-llm pack ADAPTER --engine vllm`, and build the engine from that."
            )
    if str(given.get("batch_scheduler_policy")).strip().lower() == "static_batch":
        raise UnexpectedEngineArg(
            "batch_scheduler_policy: static_batch would do nothing, since Triton's backend "
            "ignores it. Remove it."
        )
    used = {key: value for key, value in given.items() if not key.startswith("lora_")}
    return read_engine_args("tensorrt-llm", used, _ARGS)


def model_config(
    engine_folder: Path, args: Mapping[str, Any], max_batch_size: int, *, has_grammars: bool = True
) -> str:
    """Return the config.pbtxt. `has_grammars` says whether the backend reads a schema."""
    rest = dict(args)
    defaults = _TEMPLATE_DEFAULTS | {"triton_max_batch_size": max_batch_size}
    placeholders = {name: rest.pop(name, default) for name, default in defaults.items()}
    vocabulary = engine_folder / rest.pop("xgrammar_tokenizer_info_path", GRAMMAR_FILE)
    enforces_schemas = has_grammars and vocabulary.is_file()
    if "xgrammar_tokenizer_info_path" in args and not enforces_schemas:
        raise UnexpectedEngineArg(
            f"xgrammar_tokenizer_info_path needs TensorRT-LLM 0.19 or later, and {vocabulary} "
            "to exist."
        )
    parameters = {
        "gpt_model_type": rest.pop("batching_strategy", "inflight_fused_batching"),
        "gpt_model_path": engine_folder,
        "exclude_input_in_output": True,
        "enable_kv_cache_reuse": False,
        "normalize_log_probs": False,
        # From 0.19 the backend fails to load unless these three exist, if only as empty.
        "tokenizer_dir": "",
        "guided_decoding_backend": "xgrammar" if enforces_schemas else "",
        "xgrammar_tokenizer_info_path": vocabulary if enforces_schemas else "",
    }
    return render_config(
        "tensorrt_llm", placeholders | {"parameters": parameter_lines(parameters | rest)}
    )
