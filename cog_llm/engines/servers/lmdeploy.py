"""LMDeploy."""

from pathlib import Path
from typing import ClassVar

from ...config import values
from ...errors import LMDeployRequestFailed, LMDeployStreamBroken, LMDeployTimeout
from ...system.net import LOOPBACK
from ..base import Event, Logprob, Request
from .bodies import chat_fields, check_openai_ranges, refuse, response_format, sampling_fields
from .engine import ServerEngine
from .wire import Object, Wire


class LmdeployEngine(ServerEngine):
    name = "lmdeploy"
    wire = Wire("LMDeploy", LMDeployRequestFailed, LMDeployStreamBroken, LMDeployTimeout)
    timeout_error = LMDeployTimeout
    world_flag, context_flag, batch_flag = "tp", "session_len", "max_batch_size"
    aliases: ClassVar = {"tensor_parallel_size": "tp"}
    readers: ClassVar = {
        "backend": values.choice("turbomind", "pytorch"),
        "cache_max_entry_count": values.number(float, 0, 1),
        "vision_max_batch_size": values.number(int, 1, 4096),
    }
    takes_images = True

    def default_args(self) -> Object:
        return {"logprobs_mode": "raw_logprobs"}

    def command(self, folder: Path, port: int) -> list[str]:
        own = {"server_name": LOOPBACK, "server_port": port, "model_name": folder.name}
        return ["serve", "api_server", str(self.model.folder), *self.flags(self.args | own)]

    def check(self, request: Request) -> None:
        for name in ("presence_penalty", "frequency_penalty"):
            if getattr(request.sampling, name):
                raise refuse(self.name, name, "it would ignore it")
        check_openai_ranges(self.name, request)
        if request.scores:
            raise refuse(self.name, "logprobs", "it has no alternatives, and none for the prompt")
        if switches := chat_fields(request).keys() - {"messages", "chat_template_kwargs"}:
            raise refuse(self.name, max(switches), "not in a prompt with images")

    def request_for(self, request: Request) -> tuple[str, Object]:
        # Its /generate takes ids too, but has no seed and no minimum length.
        body = sampling_fields(request) | response_format(request) | chat_fields(request)
        body |= self.room(request, "max_completion_tokens") | {
            "seed": request.sampling.seed,
            "return_token_ids": True,
            "return_logprob": request.logprobs is not None,
            "include_stop_str_in_output": True,  # which is how to get the end token
            "stream_options": {"include_usage": True},
        }
        if request.sampling.greedy:  # TurboMind divides by the temperature
            body |= {"temperature": 1, "top_k": 1}
        if request.min_tokens:
            body["min_new_tokens"] = request.min_tokens
        if not request.messages:
            body["input_ids"] = list(request.prompt_ids)
        return "/v1/chat/completions", body

    def read(self, choice: Object, request: Request) -> Event:
        ids = choice.get("output_ids") or []
        if request.logprobs is None or not ids:
            return Event(ids)
        pairs = zip(choice["output_token_logprobs"], ids, strict=True)
        return Event(ids, logprobs=[Logprob(float(value)) for (value, _), _ in pairs])
