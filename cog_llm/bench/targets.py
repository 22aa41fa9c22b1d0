"""The three protocols, each reduced to timing one request."""

import asyncio
import contextlib
import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

import httpx

from ..engines.base import Connection, EngineRequest
from ..engines.capabilities import Capabilities
from ..engines.triton.client import connect_to_triton
from ..errors import CogLLMError, NothingToLoad
from ..limits import Limits
from ..system.net import redact
from ..system.sse import receive_sse
from ..system.transport import StreamingClient
from .samples import Sample
from .workload import RandomPrompt

Object = dict[str, Any]

# Cog frees a slot just after it has replied, so one that was full may be free in a moment.
_SLOT_SECONDS = 0.25


class Failed(Exception):
    """The server did not give a whole reply."""


@dataclass(frozen=True, slots=True)
class TargetOptions:
    model: str | None = None
    chat: bool = False
    fields: Object = field(default_factory=dict)  # over each request's own; None removes one
    count_tokens: Callable[[str], int] | None = None
    timeout: float = 600.0


class Target(ABC):
    name: str

    def __init__(self, client: StreamingClient, options: TargetOptions) -> None:
        self._client = client
        self._options = options

    @abstractmethod
    async def discover(self) -> bool:
        """Learn what the server takes. False if it does not look like this kind."""

    @abstractmethod
    async def _run(self, prompt: RandomPrompt, tokens: int, sample: Sample) -> None: ...

    async def time(self, prompt: RandomPrompt, tokens: int) -> Sample:
        sample = Sample()
        try:
            async with asyncio.timeout(self._options.timeout):
                await self._run(prompt, tokens, sample)
        except TimeoutError:
            sample.error = f"No whole reply within {self._options.timeout:g} s."
        except (Failed, CogLLMError) as error:
            sample.error = self._safe(str(error))
        except (httpx.HTTPError, ValueError, LookupError, TypeError, AttributeError) as error:
            sample.error = self._safe(f"{type(error).__name__}: {error}")
        sample.ended = time.perf_counter()
        if sample.tokens_out is None and self._options.count_tokens:
            sample.tokens_out = self._options.count_tokens("".join(sample.texts))
        return sample

    def _safe(self, text: str) -> str:
        key = self._client.headers.get("authorization", "").removeprefix("Bearer ")
        if key:
            text = text.replace(key, "<key>")
        text = " ".join(redact(text).split())[:300]
        return text if text.isprintable() else ascii(text)

    def _with_fields(self, body: Object) -> Object:
        return {key: v for key, v in (body | self._options.fields).items() if v is not None}

    async def _get(self, path: str) -> Object:
        response = await self._client.get(path, timeout=10)
        with contextlib.suppress(ValueError):
            content = response.json()
            if isinstance(content, dict):
                return content
        return {}

    @contextlib.asynccontextmanager
    async def _post(self, path: str, body: Object) -> AsyncIterator[httpx.Response]:
        deadline = time.monotonic() + _SLOT_SECONDS
        headers = {"accept": "text/event-stream"}
        while True:
            async with self._client.stream("POST", path, json=body, headers=headers) as response:
                if response.is_success:
                    yield response
                    return
                if response.status_code != 409 or time.monotonic() > deadline:
                    text = (await response.aread()).decode(errors="replace")
                    raise Failed(f"HTTP {response.status_code}: {text}")
            await asyncio.sleep(0.005)


class CogTarget(Target):
    name = "cog"
    _inputs: Object | None = None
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
                inputs[name.replace("_", "_new_")] = tokens
            inputs = {name: value for name, value in inputs.items() if name in self._inputs}
        prediction = await self._predict({"input": self._with_fields(inputs)}, sample)
        if prediction["status"] != "succeeded":
            raise Failed(prediction.get("error") or f"The prediction is {prediction['status']}.")
        if not sample.arrivals:
            sample.add_text("".join(prediction.get("output") or ()))
        metrics = prediction.get("metrics") or {}
        sample.tokens_in = metrics.get("input_token_count")
        sample.tokens_out = metrics.get("output_token_count")

    async def _predict(self, body: Object, sample: Sample) -> Object:
        try:
            if self._streams:
                return await self._stream(body, sample)
        except Failed as error:
            if not str(error).startswith("HTTP 406"):  # a model that does not offer streaming
                raise
            self._streams = False
        response = await self._client.post("/predictions", json=body)
        if not response.is_success:
            raise Failed(f"HTTP {response.status_code}: {response.text}")
        return dict(response.json())

    async def _stream(self, body: Object, sample: Sample) -> Object:
        async with self._post("/predictions", body) as response:
            if "event-stream" not in response.headers.get("content-type", ""):
                return dict(json.loads(await response.aread()))
            async with contextlib.aclosing(receive_sse(response)) as events:
                async for event in events:
                    if event.event == "output":
                        sample.add_text(event.json()["chunk"])
                    elif event.event == "completed":
                        return dict(event.json())
        raise Failed("The stream ended before the prediction did.")


class OpenAiTarget(Target):
    name = "openai"
    _model: str | None = None
    _counts_as_it_goes = False

    async def discover(self) -> bool:
        page = await self._get("/models")
        cards = [card for card in page.get("data") or () if isinstance(card, dict)]
        self._model = self._options.model or (cards[0].get("id") if len(cards) == 1 else None)
        if len(cards) > 1 and not self._model:
            raise NothingToLoad(f"The server has {len(cards)} models. Choose one with --model.")
        self._counts_as_it_goes = any(card.get("owned_by") in ("vllm", "cog-llm") for card in cards)
        return "data" in page or "error" in page

    async def _run(self, prompt: RandomPrompt, tokens: int, sample: Sample) -> None:
        options = {"continuous_usage_stats": True} if self._counts_as_it_goes else {}
        body: Object = {"model": self._model, "max_tokens": tokens, "ignore_eos": True}
        body |= {"temperature": 0, "stream": True}
        body["stream_options"] = {"include_usage": True, **options}
        path = "/completions"
        body["prompt"] = prompt.text
        if self._options.chat:
            path = "/chat/completions"
            body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        finished = False
        async with (
            self._post(path, self._with_fields(body)) as response,
            contextlib.aclosing(receive_sse(response)) as events,
        ):
            async for event in events:
                if event.data != "[DONE]":
                    finished |= self._take(event.json(), sample)
        if not finished:
            raise Failed("The stream ended before the reply did.")

    def _take(self, chunk: Object, sample: Sample) -> bool:
        if chunk.get("error"):
            raise Failed(json.dumps(chunk["error"]))
        choice = (chunk.get("choices") or [{}])[0]
        delta = choice.get("delta") or {}
        before = sample.tokens_out or 0
        usage = chunk.get("usage")
        if usage:
            sample.tokens_in = int(usage["prompt_tokens"])
            sample.tokens_out = int(usage["completion_tokens"])
        if self._counts_as_it_goes and usage:
            sample.add(int(usage["completion_tokens"]) - before)
        else:
            texts = (delta.get(key) for key in ("content", "reasoning_content", "reasoning"))
            sample.add_text(choice.get("text") or next(filter(None, texts), ""))
        return bool(choice.get("finish_reason"))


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
