"""Refusing weights that the CPU engine cannot take, with each way that does work."""

import shlex
from collections.abc import Mapping
from typing import Any

from ...errors import UnsupportedModel

_EXPORTER = "'optimum-intel[openvino]==2.2.*' 'torch==2.10.*'"
_QUANTISERS = {"awq": "AWQ", "gptq": "GPTQ", "fp8": "FP8", "fbgemm_fp8": "FP8", "mxfp4": "MXFP4"}
_GGUF = "set `model` to a GGUF file of it, as in `OWNER/REPO-GGUF:Q4_K_M`, which llama.cpp runs"
_GPU = "on a GPU, set `engine: vllm`"


def unsupported(model: str, reason: str, first_way: str = "") -> UnsupportedModel:
    """Return the error for a model that the converter lacks something for."""
    export = (
        f"export it in an environment of its own, with `pip install {_EXPORTER}` and `optimum-cli "
        f"export openvino --model {shlex.quote(model)} --task text-generation-with-past exported`, "
        "and set `model` to that folder"
    )
    return _refusal(model, reason, first_way, _GGUF, _GPU, export)


def cannot_cap_attention(model: str) -> UnsupportedModel:
    """Return the error for attention soft-capping, which an export would leave out too."""
    reason = "OpenVINO's attention has no attn_logit_softcapping, so its text would be wrong"
    return _refusal(model, reason, _GGUF, _GPU)


def refuse_quantised(model: str, config: Mapping[str, Any]) -> None:
    stated = config.get("quantization_config") or config.get("quantization")
    if stated:
        method = str(stated.get("quant_method") or "") if isinstance(stated, dict) else ""
        name = _QUANTISERS.get(method.lower(), method[:40])
        original = "name the model that it was made from, with `precision: int8`"
        if not config.get("quantization_config"):
            raise _refusal(model, "its weights are quantised for MLX", original, _GGUF)
        reason = f"its weights are quantised ({name or 'see quantization_config'})"
        raise _refusal(model, reason, original, _GGUF, _GPU)


def _refusal(model: str, reason: str, *ways: str) -> UnsupportedModel:
    listed = "; or ".join(filter(None, ways))
    return UnsupportedModel(f"The CPU engine cannot take {model}: {reason}. Instead, {listed}.")
