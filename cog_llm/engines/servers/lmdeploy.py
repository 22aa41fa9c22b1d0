"""LMDeploy, through its chat route, which also takes token ids.

https://github.com/InternLM/lmdeploy/tree/main/lmdeploy/serve/openai
"""

from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from ...config import Settings, values
from ...errors import LMDeployRequestFailed, LMDeployStreamBroken, LMDeployTimeout
from ...limits import Limits
from ...request.options import GRAMMARS
from ...system.net import LOOPBACK
from ...weights.model import Model
from ..base import Chunk, EngineRequest, LogPatterns, Logprob
from ..capabilities import CHOSEN_TOKENS_ONLY, IMAGES, THROUGH_TOKEN_IDS, YES, Support
from . import bodies
from .engine import ServerEngine
from .upstream import Object, UpstreamClient

# Left to itself, it takes the PyTorch backend for a model that TurboMind lacks.
# https://github.com/InternLM/lmdeploy/blob/main/lmdeploy/pytorch/strategies/ar/sampling.py
_TURBOMIND = Support(
    needs="`backend: turbomind` in engine_args, since the PyTorch backend leaves the prompt out"
)


class LmdeployEngine(ServerEngine):
    """`lmdeploy serve api_server`."""

    name = "lmdeploy"
    upstream = UpstreamClient(
        "LMDeploy", LMDeployRequestFailed, LMDeployStreamBroken, LMDeployTimeout
    )
    timeout_error = LMDeployTimeout
    world_flag = "tp"
    context_flag = "session_len"
    batch_flag = "max_batch_size"
    aliases: ClassVar = {"tensor_parallel_size": "tp"}
    readers: ClassVar = {
        "backend": values.choice("turbomind", "pytorch"),
        "cache_max_entry_count": values.number(float, 0, 1),
        "vision_max_batch_size": values.number(int, 1, 4096),
    }
    url_args = ("backend",)
    switches = (
        *("enable_prefix_caching", "eager_mode", "trust_remote_code", "language_model_only"),
        *("enable_microbatch", "enable_eplb", "enable_abort_handling", "use_logn_attn"),
        *("disable_metrics", "disable_fastapi_docs", "allow_credentials"),
    )
    memory_advice = (
        "Lower context_length or max_concurrency, raise world_size, or use quantised weights. In "
        "engine_args, lower cache_max_entry_count, or set quant_policy: 8."
    )
    log_patterns = LogPatterns(
        aftermath=r"ZMQ engine process is not alive", out_of_memory=r"No enough gpu memory"
    )
    # Its PyTorch backend runs in these, and its server outlives them. TurboMind runs in the server.
    # https://github.com/InternLM/lmdeploy/blob/main/lmdeploy/pytorch/engine/mp_engine/zmq_engine.py
    required_processes = ("ZMQMPEngine", "ray::RayWorkerWrapper")
    # It takes presence and frequency penalties, and ignores them. TurboMind ignores logit_bias
    # too, and the PyTorch backend fails on it, since it cannot pickle it for its engine's process.
    supports = THROUGH_TOKEN_IDS | {
        **dict.fromkeys(("top_p", "top_k", "min_p", "seed"), YES),
        "repetition_penalty": _TURBOMIND,
        **dict.fromkeys(("min_tokens", "ignore_eos", *GRAMMARS), YES),
        "add_generation_prompt": Support(with_images=False),
        "continue_final_message": Support(with_images=False),
        "temperature": bodies.OPENAI_TEMPERATURE,
        "logprobs": CHOSEN_TOKENS_ONLY,
        "image": IMAGES,
    }

    def __init__(self, model: Model, settings: Settings) -> None:
        super().__init__(model, settings)
        if self.args.get("backend") == "turbomind":
            met = self.capabilities.met | {_TURBOMIND.needs}
            self.capabilities = replace(self.capabilities, met=met)

    def default_args(self) -> Object:
        return {"logprobs_mode": "raw_logprobs"}

    def command(self, folder: Path, port: int) -> list[str]:
        own = {"server_name": LOOPBACK, "server_port": port, "model_name": folder.name}
        own["api_keys"] = self.api_key  # it has no variable for this
        return ["serve", "api_server", str(self.model.folder), *self.flags(self.args | own)]

    def request_for(self, request: EngineRequest, limits: Limits) -> tuple[str, Object]:
        # Its /generate takes ids too, but has no seed and no minimum length.
        body = bodies.sampling_fields(request, self.supports) | bodies.grammar_fields(request)
        body |= bodies.length_field(request, "max_completion_tokens", limits.context_length)
        body |= bodies.chat_fields(request) | {
            "seed": request.seed,
            "return_token_ids": True,
            "return_logprob": request.logprobs is not None,
            "include_stop_str_in_output": True,  # which is how to get the end token
            "stream_options": {"include_usage": True},
        }
        if request.sampling.greedy:  # TurboMind divides by the temperature
            body |= {"temperature": 1, "top_k": 1}
        regex = body.pop("structured_outputs", {}).get("regex")
        if regex:
            body["response_format"] = {"type": "regex_schema", "regex_schema": regex}
        if request.min_tokens:
            body["min_new_tokens"] = request.min_tokens
        if not request.messages:
            body["input_ids"] = list(request.prompt_ids)
        return "/v1/chat/completions", body

    def read(self, choice: Object, request: EngineRequest) -> Chunk:
        ids = choice.get("output_ids") or []
        if request.logprobs is None or not ids:
            return Chunk(ids)
        pairs = zip(choice["output_token_logprobs"], ids, strict=True)
        return Chunk(ids, logprobs=[Logprob(float(value)) for (value, _), _ in pairs])
