"""The parts of a request's body that these servers share."""

import json
from collections.abc import Mapping
from typing import Any

from ...errors import UnsupportedOption
from ..base import Request
from .wire import Object, signed_seed

_OPENAI_LIMIT = 2
_MESSAGE_KEYS = ("role", "content", "name", "tool_call_id")
_SWITCHES = ("add_generation_prompt", "continue_final_message")


def refuse(engine: str, option: str, why: str = "") -> UnsupportedOption:
    return UnsupportedOption(
        f"The {engine} engine cannot honour {option}{why and ': ' + why}. Leave it out.", option
    )


def check_openai_ranges(engine: str, request: Request) -> None:
    for name in ("temperature", "presence_penalty", "frequency_penalty"):
        if abs(getattr(request.sampling, name)) > _OPENAI_LIMIT:
            low = 0 if name == "temperature" else -_OPENAI_LIMIT
            raise UnsupportedOption(f"The {engine} engine takes a {name} from {low} to 2.", name)


def sampling_fields(request: Request) -> Object:
    """All of them, since a server fills in what is missing from the model's own files."""
    sampling, greedy = request.sampling, request.sampling.greedy
    return {
        "stream": True,
        "temperature": 0 if greedy else sampling.temperature,
        "top_p": 1 if greedy else sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": 0,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "seed": signed_seed(sampling.seed),
        "ignore_eos": not request.end_ids,
    }


def response_format(request: Request) -> Object:
    if request.json_schema is None:
        return {}
    schema = {"name": "reply", "schema": json.loads(request.json_schema)}
    return {"response_format": {"type": "json_schema", "json_schema": schema}}


def chat_fields(request: Request) -> Object:
    variables = dict(request.template_variables)
    fields: Object = {"messages": [_message(message) for message in request.messages or ()]}
    if variables.get("continue_final_message"):
        variables.setdefault("add_generation_prompt", False)
    fields |= {name: variables.pop(name) for name in _SWITCHES if name in variables}
    return fields | ({"chat_template_kwargs": variables} if variables else {})


def _message(message: Mapping[str, Any]) -> Object:
    """Back in OpenAI's form, and without the keys that we have not checked."""
    sent = {key: message[key] for key in _MESSAGE_KEYS if key in message}
    for call in message.get("tool_calls", ()):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        listed = {"id": call.get("id", ""), "type": "function", "function": function}
        sent.setdefault("tool_calls", []).append(listed)
    return sent
