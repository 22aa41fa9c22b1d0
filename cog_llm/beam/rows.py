"""From a pipeline's elements and `inference_args` to the inputs of a request."""

import json
from collections.abc import Mapping
from typing import Any

from ..errors import (
    InvalidArgument,
    InvalidMessages,
    PromptRequired,
    UnsupportedOption,
    brief,
    suggest,
)
from ..limits import json_size
from ..request.inputs import Inputs, check_names
from ..request.merging import without_rival_grammar
from ..request.options import TYPES
from ..server.openai.bodies import ChatBody, CompletionBody

Object = dict[str, Any]

_PROMPTS = ("prompt", "messages", "prompt_ids")
_NO_PLACE = {
    "n": "Each row gives one reply: repeat the row for more.",
    "stream": "A reply comes whole.",
    "echo": "The result's `example` is the prompt.",
}


def read_inference_args(given: Mapping[str, Any] | None, *, chat: bool) -> Object:
    """Check `inference_args`: our inputs, or the arguments of OpenAI's client, as in Beam."""
    if not isinstance(given or {}, Mapping):
        raise InvalidArgument(f"inference_args must be a dict, not {brief(given)}.")
    given = dict(given or {})
    extra = given.pop("extra_body", None) or {}
    if not isinstance(extra, Mapping):
        raise InvalidArgument(f"extra_body must be a dict, not {brief(extra)}.", "extra_body")
    given |= extra
    given = {name: _plain(value) for name, value in given.items() if value is not None}
    for name in sorted(given.keys() & {*_PROMPTS, "model"}):
        where = "the handler" if name == "model" else "each row"
        raise InvalidArgument(f"{name} comes from {where}. Remove it from inference_args.", name)
    if chat and "prompt_template" in given:
        raise InvalidArgument(
            "A conversation goes through the chat template. For prompt_template, use "
            "CompletionModelHandler.",
            "prompt_template",
        )
    # To OpenAI's chat, `logprobs` is a switch; to us and to its completions, a count.
    theirs = {
        name: given.pop(name)
        for name, value in list(given.items())
        if name not in TYPES or (chat and name == "logprobs" and isinstance(value, bool))
    }
    inputs = given | _from_openai(theirs, chat) if theirs else given
    Inputs.parse(inputs)
    return inputs


def _from_openai(given: Object, chat: bool) -> Object:
    kind = ChatBody if chat else CompletionBody
    no_prompt: Object = {"messages": []} if chat else {"prompt": ""}
    for name in given.keys() - kind.names() - kind.harmless - kind.unsupported.keys():
        hint = suggest(name, TYPES.keys() | kind.names())
        raise InvalidArgument(f"Unknown input {brief(name)}. {hint}", name)
    body = kind.read(given | no_prompt)
    for name, advice in _NO_PLACE.items():
        if name in given and given[name] != kind.model_fields[name].default:
            raise UnsupportedOption(f"{name} cannot be honoured in a pipeline. {advice}", name)
    return {name: value for name, value in body.inputs().items() if value is not None}


def completion_inputs(element: object) -> Object:
    return _fields(element) or {"prompt": element}


def refuse_blank(inputs: Object) -> None:
    """Refuse a prompt of white space, which a model could continue but is a blank row here."""
    prompt = inputs.get("prompt")
    is_raw = inputs["prompt_template"] == "{prompt}"
    if is_raw and isinstance(prompt, str) and prompt.isspace():
        raise PromptRequired("The row is blank. Filter such rows out, or fill them.", "prompt")


def chat_inputs(element: object) -> Object:
    inputs = _fields(element) or {"prompt" if isinstance(element, str) else "messages": element}
    if "role" in inputs:
        raise InvalidMessages(
            "A row is a whole conversation. Put the message in a list.", "messages"
        )
    messages = _plain(inputs.get("messages"))
    prompt = inputs.get("prompt")
    if isinstance(messages, list | tuple):
        inputs["messages"] = [_message(message) for message in messages]
    elif messages is None and isinstance(prompt, str) and prompt.strip():
        # As a message, so that a model without a chat template refuses it.
        inputs["messages"] = [{"role": "user", "content": inputs.pop("prompt")}]
    return inputs


def as_json(shared: Object, row: Object) -> str:
    """Return a row's inputs as JSON, since the host cannot import a pipeline's own classes."""
    check_names(row)
    given = {name: _plain(value) for name, value in row.items() if value is not None}
    if "logit_bias" in given:  # its keys may be numbers, which JSON turns into text
        TYPES["logit_bias"].check("logit_bias", given["logit_bias"])
    for name, value in given.items():
        if name == "prompt" and not isinstance(value, str):
            raise InvalidArgument(f"prompt must be text, not {brief(value)}.", name)
        if name != "logit_bias" and (name != "prompt_ids" or not isinstance(value, list | tuple)):
            json_size(name, value)
    try:
        return json.dumps(without_rival_grammar(shared, given) | given)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"The row must be plain JSON: {error}.") from None


def _fields(value: Any) -> Object | None:
    """Return the fields of a dict, a `beam.Row` or a named tuple."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    return dict(value) if isinstance(value, Mapping) else None


def _message(message: Any) -> Any:
    # By its shape, since importing Beam's OpenAIChatMessage needs the `openai` package.
    fields = _fields(message)
    if fields is None and hasattr(message, "role"):
        return {"role": message.role, "content": getattr(message, "content", None)}
    return message if fields is None else fields


def _plain(value: Any) -> Any:
    """Convert numpy's numbers and arrays, which rows from pandas and Parquet hold."""
    return value.tolist() if hasattr(value, "tolist") else value
