"""TensorRT-LLM's own server, which loads a checkpoint with no engine to build.

https://github.com/NVIDIA/TensorRT-LLM/blob/main/tensorrt_llm/serve/openai_protocol.py
"""

import contextlib
import json
import re
from pathlib import Path
from typing import ClassVar

import httpx
import yaml

from ...config import Settings, values
from ...config.files import parse_yaml, read_model_json, read_text
from ...errors import (
    TrtllmServeRequestFailed,
    TrtllmServeStreamBroken,
    TrtllmServeTimeout,
    UnexpectedEngineArg,
)
from ...limits import Limits
from ...request.options import GRAMMARS
from ...system.net import LOOPBACK
from ...weights.model import Model
from ..base import Chunk, EngineRequest
from ..capabilities import THROUGH_TOKEN_IDS, YES, Support
from ..tensorrt.installation import installed_version, release
from .bodies import sampling_fields
from .engine import ServerEngine
from .launching import KEY_GUARD
from .upstream import Object, UpstreamClient

_FILE = "extra_llm_api_options"
# Options that are no flags. These go into that file, and so does any that holds a mapping.
_IN_FILE = ("guided_decoding_backend", "enable_chunked_prefill", "sampler_type")
# Before this release the default sampler ignores seeds and penalties, and the other one does not.
# https://github.com/NVIDIA/TensorRT-LLM/issues/3700
_WHOLE_SAMPLER = (1, 3)
_OTHER_SAMPLER = "TRTLLMSampler"
# Its release candidates gained them one by one, in https://github.com/NVIDIA/TensorRT-LLM/pull/16485
# and https://github.com/NVIDIA/TensorRT-LLM/pull/17172, and --middleware before those.
_CANDIDATE = re.compile(r"1\.3\.0\.?(rc|dev|a|b)")
_SAMPLER = Support(
    needs=f"trtllm-serve 1.3.0 or later and no candidate for it, or sampler_type {_OTHER_SAMPLER}"
)
# It sizes the vector of biases by the tokenizer, less its added tokens, and the model must agree.
# https://github.com/NVIDIA/TensorRT-LLM/pull/13184
_BIASES = Support(needs="trtllm-serve 1.1, and a model with no tokens beyond its base vocabulary")
_BACKEND = Support(needs="a guided_decoding_backend")


def _is_1_3(version: str) -> bool:
    return release(version) >= _WHOLE_SAMPLER and not _CANDIDATE.match(version)


class TrtllmServeEngine(ServerEngine):
    """`trtllm-serve`."""

    name = "trtllm-serve"
    upstream = UpstreamClient(
        name, TrtllmServeRequestFailed, TrtllmServeStreamBroken, TrtllmServeTimeout
    )
    timeout_error = TrtllmServeTimeout
    world_flag = "tp_size"
    context_flag = "max_seq_len"
    batch_flag = "max_batch_size"
    more_world_flags = ("pp_size",)
    memory_advice = (
        "Lower context_length or max_concurrency, raise world_size, or use quantised weights. In "
        "engine_args, lower kv_cache_free_gpu_memory_fraction or max_num_tokens."
    )
    aliases: ClassVar = {"tensor_parallel_size": "tp_size", "config": _FILE}
    readers: ClassVar = {_FILE: values.path}
    url_args = ("guided_decoding_backend", "sampler_type")
    switches = ("trust_remote_code", "enable_attention_dp")
    sends_end_token = False
    can_be_named = False
    supports = THROUGH_TOKEN_IDS | {
        **dict.fromkeys(("temperature", "top_p", "top_k", "min_tokens", "ignore_eos"), YES),
        **dict.fromkeys(("seed", "min_p", "repetition_penalty"), _SAMPLER),
        **dict.fromkeys(("presence_penalty", "frequency_penalty"), _SAMPLER),
        "logit_bias": _BIASES,
        **dict.fromkeys(GRAMMARS, _BACKEND),
    }

    def __init__(self, model: Model, settings: Settings) -> None:
        super().__init__(model, settings)
        if not settings.engine_url:
            self._version = installed_version(self.program.parent.parent) or ""
        self._options = self.args if settings.engine_url else self._take_file_options()
        base = read_model_json(model.tokenizer_folder / "tokenizer.json").get("model") or {}
        self._biases_fit = len(base.get("vocab", ())) == self.capabilities.limits.vocab_size

    def default_args(self) -> Object:
        separate = self.model.tokenizer_folder != self.model.folder
        return {"tokenizer": self.model.tokenizer_folder} if separate else {}

    def _take_file_options(self) -> Object:
        """Take the options that are no flags out of `args`, for the server's YAML file."""
        args = self.args
        # Without a backend it takes a schema and ignores it. Without chunks, prompts end at 8,192.
        options: Object = {"guided_decoding_backend": "xgrammar", "enable_chunked_prefill": True}
        installed = release(self._version)
        if installed and installed < _WHOLE_SAMPLER:
            options["sampler_type"] = _OTHER_SAMPLER
        path = args.pop(_FILE, None)
        if path:
            listed = parse_yaml(read_text(path), str(path), loader=yaml.SafeLoader) or {}
            if not isinstance(listed, dict):
                raise UnexpectedEngineArg(f"{path} must hold lines of `name: value`.")
            options |= listed
        for key in [key for key in args if key in _IN_FILE or isinstance(args[key], dict)]:
            options[key] = values.typed(args.pop(key))
        return options

    def command(self, folder: Path, port: int) -> list[str]:
        (folder / "options.yaml").write_text(yaml.safe_dump(self._options))
        args = self.args | {"host": LOOPBACK, "port": port, _FILE: folder / "options.yaml"}
        guard = [KEY_GUARD] if _is_1_3(self._version) else []
        return [str(self.model.folder), *self.flags(args, "_"), *guard]

    async def needs_met(self, client: httpx.AsyncClient) -> set[str]:
        version = ""
        with contextlib.suppress(ValueError, LookupError, TypeError):
            version = str((await client.get("/version", timeout=10)).json()["version"])
        sampler = self._options.get("sampler_type")
        holds = {
            _SAMPLER: _is_1_3(version) or sampler == _OTHER_SAMPLER,
            _BIASES: release(version) >= (1, 1) and self._biases_fit,
            _BACKEND: self._options.get("guided_decoding_backend"),
        }
        return {support.needs for support, is_met in holds.items() if is_met}

    def request_for(self, request: EngineRequest, limits: Limits) -> tuple[str, Object]:
        body = sampling_fields(request, self.supports) | {
            "prompt": list(request.prompt_ids),
            "max_tokens": request.max_tokens,
            "min_tokens": request.min_tokens,
            "seed": request.seed,
            "detokenize": False,
        }
        if request.sampling.greedy:
            body |= {"temperature": 1, "top_k": 1}
        # It would obey these before min_tokens. Unsent, they still end the reply when we see them.
        if not request.min_tokens:
            body["stop_token_ids"] = list(request.end_ids)
        if request.grammar and request.grammar.kind == "regex":
            body["response_format"] = {"type": "regex", "regex": request.grammar.text}
        elif request.grammar:  # OpenAI's form is misread up to 1.2
            body["response_format"] = {"type": "json", "schema": json.loads(request.grammar.text)}
        return "/v1/completions", body

    def read(self, choice: Object, request: EngineRequest) -> Chunk:
        if choice.get("text"):  # which must not come without its ids
            return Chunk(choice["token_ids"])
        return Chunk(choice.get("token_ids") or [])
