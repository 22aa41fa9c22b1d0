"""TensorRT-LLM's own server, which loads a checkpoint with no engine to build."""

import contextlib
import json
from pathlib import Path
from typing import ClassVar

import httpx
import yaml

from ...config import values
from ...config.files import parse_yaml, read_text
from ...errors import (
    TrtllmServeRequestFailed,
    TrtllmServeStreamBroken,
    TrtllmServeTimeout,
    UnexpectedEngineArg,
)
from ...system.net import LOOPBACK
from ..base import Event, Request
from ..tensorrt.installation import installed_version, release
from .bodies import refuse, sampling_fields
from .engine import ServerEngine
from .wire import Object, Wire

_FILE = "extra_llm_api_options"
# WorkerOptions that are no flags. These go into that file, and so does any that holds a mapping.
_IN_FILE = ("guided_decoding_backend", "enable_chunked_prefill", "sampler_type")
# Before this release the default sampler ignores seeds and penalties, and the other one does not.
_WHOLE_SAMPLER, _OTHER_SAMPLER = (1, 3), "TRTLLMSampler"
_PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}


class TrtllmServeEngine(ServerEngine):
    name = "trtllm-serve"
    wire = Wire(name, TrtllmServeRequestFailed, TrtllmServeStreamBroken, TrtllmServeTimeout)
    timeout_error = TrtllmServeTimeout
    world_flag, context_flag, batch_flag = "tp_size", "max_seq_len", "max_batch_size"
    aliases: ClassVar = {"tensor_parallel_size": "tp_size", "config": _FILE}
    readers: ClassVar = {_FILE: values.path}
    statements = ("guided_decoding_backend", "sampler_type")
    sends_end_token = can_be_named = False
    _release: tuple[int, ...] = ()
    _options: Object | None = None  # of the file, if we wrote one

    def default_args(self) -> Object:
        separate = self.model.tokenizer_folder != self.model.folder
        return {"tokenizer": self.model.tokenizer_folder} if separate else {}

    def command(self, folder: Path, port: int) -> list[str]:
        args = dict(self.args)
        # Without a backend it takes a schema and ignores it. Without chunks, prompts end at 8,192.
        options: Object = {"guided_decoding_backend": "xgrammar", "enable_chunked_prefill": True}
        if () < release(installed_version(self.program.parent.parent) or "") < _WHOLE_SAMPLER:
            options["sampler_type"] = _OTHER_SAMPLER
        if path := args.pop(_FILE, None):
            listed = parse_yaml(read_text(path), str(path), loader=yaml.SafeLoader) or {}
            if not isinstance(listed, dict):
                raise UnexpectedEngineArg(f"{path} must hold lines of `name: value`.")
            options |= listed
        for key in [key for key in args if key in _IN_FILE or isinstance(args[key], dict)]:
            options[key] = values.typed(args.pop(key))
        self._options = options
        (folder / "options.yaml").write_text(yaml.safe_dump(options))
        args |= {"host": LOOPBACK, "port": port, _FILE: folder / "options.yaml"}
        return [str(self.model.folder), *self.flags(args, "_")]

    async def is_ready(self, client: httpx.AsyncClient, folder: Path | None) -> bool:
        if not await super().is_ready(client, folder):
            return False
        with contextlib.suppress(ValueError, LookupError, TypeError):
            self._release = release((await client.get("/version", timeout=10)).json()["version"])
        return True

    def check(self, request: Request) -> None:
        options, sampling = self._options or self.args, request.sampling
        if request.logprobs is not None:
            raise refuse(self.name, "logprobs")
        if request.json_schema is not None and not options.get("guided_decoding_backend"):
            why = "engine_args does not name the server's guided_decoding_backend"
            raise refuse(self.name, "json_schema", why)
        if self._release < _WHOLE_SAMPLER and options.get("sampler_type") != _OTHER_SAMPLER:
            used = [name for name, off in _PENALTIES.items() if getattr(sampling, name) != off]
            for name in used + ["seed"] * (sampling.seed_is_callers and not sampling.greedy):
                raise refuse(self.name, name, f"before 1.3 it needs sampler_type {_OTHER_SAMPLER}")

    def request_for(self, request: Request) -> tuple[str, Object]:
        body = sampling_fields(request) | {
            "prompt": list(request.prompt_ids),
            "max_tokens": request.max_tokens,
            "min_tokens": request.min_tokens,
            "seed": request.sampling.seed,
            "detokenize": False,
        }
        if request.sampling.greedy:
            body |= {"temperature": 1, "top_k": 1}
        # It would obey these before min_tokens. Unsent, they still end the reply when we see them.
        if not request.min_tokens:
            body["stop_token_ids"] = list(request.end_ids)
        if request.json_schema is not None:  # OpenAI's form is misread up to 1.2
            body["response_format"] = {"type": "json", "schema": json.loads(request.json_schema)}
        return "/v1/completions", body

    def read(self, choice: Object, request: Request) -> Event:
        return Event(choice["token_ids"] if choice.get("text") else choice.get("token_ids") or [])
