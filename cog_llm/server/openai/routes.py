"""OpenAI's routes."""

import time
from collections.abc import Iterator
from dataclasses import replace

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from ...llm import LLM, Observer
from ...request.identity import Identity
from ...system.fast_json import dumps
from ..bodies import Object
from ..routing import AppLLM, AppMetrics, BoundedRoute
from ..streaming import EventStream, Json
from .bodies import ChatBody, CompletionBody
from .service import model_name, model_names, no_such_model, prepare

_STARTED = int(time.time())

router = APIRouter(route_class=BoundedRoute)


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatBody, llm: AppLLM, metrics: AppMetrics) -> Response:
    return await _complete(llm, body, metrics)


@router.post("/v1/completions")
@router.post("/lm-eval/v1/completions")  # beside the tokenizer's routes for that client
async def completions(body: CompletionBody, llm: AppLLM, metrics: AppMetrics) -> Response:
    return await _complete(llm, body, metrics)


@router.get("/v1/models")
async def models(llm: AppLLM) -> Response:
    return Json({"object": "list", "data": [_model_card(llm, name) for name in model_names(llm)]})


@router.get("/v1/models/{name:path}")
async def model(name: str, llm: AppLLM) -> Response:
    if name not in model_names(llm):
        raise no_such_model(llm, name)
    return Json(_model_card(llm, name))


async def _complete(llm: LLM, body: ChatBody | CompletionBody, observer: Observer) -> Response:
    renderer = await prepare(llm, body, observer=observer)
    if body.stream:
        return EventStream(renderer.stream(body.stream_options))
    completion = await renderer.whole()
    if renderer.has_logprobs:
        return StreamingResponse(_choice_by_choice(completion), media_type="application/json")
    return Json(completion)


def _choice_by_choice(completion: Object) -> Iterator[bytes]:
    """Yield a completion's JSON in pieces. With log-probs, the whole can be hundreds of MiB."""
    choices = completion.pop("choices")
    yield dumps(completion).removesuffix(b"}") + b',"choices":['
    for index, choice in enumerate(choices):
        yield b"," + dumps(choice) if index else dumps(choice)
    yield b"]}"


def _model_card(llm: LLM, name: str) -> Object:
    info = llm.info
    card = {"id": name, "object": "model", "created": _STARTED}
    identity = info.identity
    if name in info.loras:
        card["parent"] = model_name(llm)
        adapter = info.lora_identities.get(name, Identity(name))
        identity = replace(identity, adapters=(*identity.adapters, adapter))
    card["weights"] = identity.as_json()
    return card | {"owned_by": "cog-llm", "max_model_len": info.context_length}
