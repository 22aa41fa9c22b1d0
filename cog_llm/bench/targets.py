"""The servers that can be loaded: Cog, OpenAI-compatible and Triton. Each times one request."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import httpx

from ..engines.base import Connection, EngineRequest
from ..engines.capabilities import Capabilities
from ..engines.triton.client import connect_to_triton
from ..errors import CogLLMError, NothingToLoad
from ..limits import Limits
from ..system.net import redact
from ..system.openai_client import OpenAIClient, ServerError, raise_for_status
from ..system.sse import receive_sse
from ..system.transport import StreamingClient
from .samples import Sample
from .workload import RandomPrompt

Object = dict[str, Any]

# Cog frees a slot just after it has replied, so one that was full may be free in a moment.
_SLOT_SECONDS = 0.25


@dataclass(frozen=True, slots=True)
class TargetOptions:
    """What the command line says about every request."""

    model: str | None = None
    chat: bool = False
    fields: Object = field(default_factory=dict)  # over each request's own; None removes one
    count_tokens: Callable[[str], int] | None = None
    timeout: float = 600.0


class Target(ABC):
    """A server under load."""

    name: str

    def __init__(self, client: StreamingClient, options: TargetOptions) -> None:
        self._client = client
        self._options = options

    @abstractmethod
    async def discover(self) -> bool:
        """Learn what the server takes. False if it does not look like this kind."""

    @abstractmethod
    async def _run(self, prompt: RandomPrompt, tokens: int, sample: Sample) -> None:
        """Ask for `tokens` tokens, and record in `sample` how they arrive."""

    async def time(self, prompt: RandomPrompt, tokens: int) -> Sample:
        """Time one request. A failure is recorded in the sample, and not raised."""
        sample = Sample()
        try:
            async with asyncio.timeout(self._options.timeout):
                await self._run(prompt, tokens, sample)
        except TimeoutError:
            sample.error = f"No whole reply within {self._options.timeout:g} s."
        except (ServerError, CogLLMError) as error:
            sample.error = self._safe(str(error))
        except (httpx.HTTPError, ValueError, LookupError, TypeError, AttributeError) as error:
            sample.error = self._safe(f"{type(error).__name__}: {error}")
        sample.ended = time.perf_counter()
        if sample.tokens_out is None and self._options.count_tokens:
            sample.tokens_out = self._options.count_tokens("".join(sample.texts))
        return sample

    def _safe(self, text: str) -> str:
        """Return a server's text as one short line, without the key or control characters."""
        key = self._client.headers.get("authorization", "").removeprefix("Bearer ")
        if key:
            text = text.replace(key, "<key>")
        text = " ".join(redact(text).split())[:300]
        return text if text.isprintable() else ascii(text)

    def _with_fields(self, body: Object) -> Object:
        merged = body | self._options.fields
        return {key: value for key, value in merged.items() if value is not None}

    async def _get(self, path: str) -> Object:
        """Return the JSON object at a path, or an empty one if there is anything else."""
        response = await self._client.get(path, timeout=10)
        with contextlib.suppress(ValueError):
            content = response.json()
            if isinstance(content, dict):
                return content
        return {}


class CogTarget(Target):
    name = "cog"
    _inputs: Object | None = None  # the model's, if its schema can be read
    _streams = True

    async def discover(self) -> bool:
        if "status" not in await self._get("/health-check"):
            return False
        with contextlib.suppress(LookupError, TypeError):
            schemas = (await self._get("/openapi.json"))["components"]["schemas"]
            self._inputs = schemas["Input"]["properties"]
        return True

    async def _run(self, prompt: RandomPrompt, tokens: int, sample: Sample) -> None:
        inputs: Object = {"prompt": prompt.text, "prompt_template": "{prompt}", "temperature": 0}
        inputs |= {"max_tokens": tokens, "min_tokens": tokens}
        if self._options.chat:
            del inputs["prompt_template"]
        if self._inputs is not None:
            for name in {"max_tokens", "min_tokens"} - self._inputs.keys():
                inputs[name.replace("_", "_new_")] = tokens  # such as max_new_tokens
            inputs = {name: value for name, value in inputs.items() if name in self._inputs}
        prediction = await self._predict({"input": self._with_fields(inputs)}, sample)
        if prediction["status"] != "succeeded":
            raise ServerError(
                prediction.get("error") or f"The prediction is {prediction['status']}."
            )
        if not sample.arrivals:
            sample.add_text("".join(prediction.get("output") or ()))
        metrics = prediction.get("metrics") or {}
        sample.tokens_in = metrics.get("input_token_count")
        sample.tokens_out = metrics.get("output_token_count")

    async def _predict(self, body: Object, sample: Sample) -> Object:
        """Return the finished prediction, as a stream if the model offers one."""
        deadline = time.monotonic() + _SLOT_SECONDS
        while True:
            streams = self._streams
            try:
                return await self._post(body, sample, streams)
            except ServerError as error:
                if error.status == 406 and streams:
                    self._streams = False
                elif error.status == 409 and time.monotonic() < deadline:
                    await asyncio.sleep(0.005)
                else:
                    raise

    async def _post(self, body: Object, sample: Sample, streams: bool) -> Object:
        headers = {"accept": "text/event-stream"} if streams else {}
        async with self._client.stream("POST", "/predictions", json=body, headers=headers) as reply:
            await raise_for_status(reply)
            if "event-stream" not in reply.headers.get("content-type", ""):
                await reply.aread()
                return dict(reply.json())
            async with contextlib.aclosing(receive_sse(reply)) as events:
                async for event in events:
                    if event.event == "output":
                        sample.add_text(event.json()["chunk"])
                    elif event.event == "completed":
                        return dict(event.json())
        raise ServerError("The stream ended before the prediction did.")


class OpenAITarget(Target):
    name = "openai"

    def __init__(self, client: StreamingClient, options: TargetOptions) -> None:
        super().__init__(client, options)
        self._api = OpenAIClient(client)
        self._model = options.model
        self._has_running_usage = False  # whether every chunk can carry the token count

    async def discover(self) -> bool:
        try:
            cards = await self._api.list_models()
        except ServerError as error:
            return error.message is not None  # it fails in OpenAI's form
        if cards is None:
            return False
        if len(cards) > 1 and not self._model:
            raise NothingToLoad(f"The server has {len(cards)} models. Choose one with --model.")
        if cards and not self._model:
            self._model = cards[0]["id"]
        self._has_running_usage = any(card.get("owned_by") in ("vllm", "cog-llm") for card in cards)
        return True

    def _body(self, prompt: RandomPrompt, tokens: int) -> Object:
        body: Object = {
            "model": self._model,
            "max_tokens": tokens,
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self._has_running_usage:
            body["stream_options"]["continuous_usage_stats"] = True
        if self._options.chat:
            body["messages"] = [{"role": "user", "content": prompt.text}]
        else:
            body["prompt"] = prompt.text
        return self._with_fields(body)

    async def _run(self, prompt: RandomPrompt, tokens: int, sample: Sample) -> None:
        path = "chat/completions" if self._options.chat else "completions"
        is_finished = False
        async with contextlib.aclosing(
            self._api.stream(path, self._body(prompt, tokens))
        ) as deltas:
            async for delta in deltas:
                if self._has_running_usage and delta.completion_tokens is not None:
                    sample.add(delta.completion_tokens - (sample.tokens_out or 0))
                else:
                    sample.add_text(delta.reasoning + delta.text)
                if delta.completion_tokens is not None:
                    sample.tokens_in = delta.prompt_tokens
                    sample.tokens_out = delta.completion_tokens
                is_finished |= bool(delta.finish_reason)
        if not is_finished:
            raise ServerError("The reply has no finish reason.")


class TritonTarget(Target):
    name = "triton"
    _connection: Connection

    async def discover(self) -> bool:
        if "version" not in await self._get("/v2"):
            return False
        if self._options.chat or self._options.fields:
            raise NothingToLoad("Triton takes token ids, so --chat and -i do not apply to it.")
        stated = Capabilities(self.name, Limits(2**31, 2**31), {})  # the server enforces its own
        connection = await connect_to_triton(self._client, stated)
        if not connection:
            raise NothingToLoad("Triton is not ready. Wait until it has loaded the model.")
        self._connection = connection
        return True

    async def _run(self, prompt: RandomPrompt, tokens: int, sample: Sample) -> None:
        request = EngineRequest(prompt.ids, max_tokens=tokens)
        async with contextlib.aclosing(self._connection.generate(request)) as chunks:
            async for chunk in chunks:
                sample.add(len(chunk.ids))
        sample.tokens_in = len(prompt.words)
        sample.tokens_out = sum(sample.sizes)
