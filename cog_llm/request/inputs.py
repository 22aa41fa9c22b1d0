"""A request's inputs, checked once for every front end."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ..errors import (
    ConflictingInputs,
    InvalidArgument,
    InvalidArgumentMaxTokens,
    InvalidArgumentMinTokens,
    brief,
    suggest,
)
from ..text.chat import check_variables
from . import limits
from .images import image_part, images_in
from .messages import clean_messages
from .schemas import read_schema
from .tools import Tools

_FLOAT32_MAX = 3.4e38


@dataclass(frozen=True, slots=True)
class Range:
    kind: type[int] | type[float]
    low: float
    high: float = math.inf

    def check(self, name: str, value: object) -> int | float:
        if self.kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        is_number = isinstance(value, int | self.kind) and not isinstance(value, bool)
        if is_number and isinstance(value, int | float) and self.low <= value <= self.high:
            return self.kind(value)
        raise InvalidArgument(f"{name} must be {self}, not {brief(value)}.", name)

    def __str__(self) -> str:
        noun = "a whole number" if self.kind is int else "a number"
        if self.high == math.inf:
            return f"{noun} of at least {self.low}"
        return f"{noun} from {self.low} to {self.high}"


# The inputs that a deployment's `defaults` may set.
DEFAULTABLE = {
    "max_tokens": Range(int, 1),
    "min_tokens": Range(int, -1),
    "temperature": Range(float, 0, 5),
    "top_p": Range(float, 0, 1),
    "top_k": Range(int, -1),
    "length_penalty": Range(float, 0, 5),
    "presence_penalty": Range(float, -_FLOAT32_MAX, _FLOAT32_MAX),
    "frequency_penalty": Range(float, -_FLOAT32_MAX, _FLOAT32_MAX),
    "repetition_penalty": Range(float, 0.01, 100),
    "seed": Range(int, -(2**63), 2**64 - 1),
}
_NUMBERS = DEFAULTABLE | {"max_new_tokens": Range(int, 1), "min_new_tokens": Range(int, -1)}
_NUMBERS["logprobs"] = Range(int, 0, limits.MAX_TOP_LOGPROBS)
_TEXTS = ("prompt", "system_prompt", "prompt_template")
_FLAGS = (
    *("ignore_eos", "include_stop_str_in_output", "log_performance_metrics"),
    *("add_bos", "prompt_logprobs", "parallel_tool_calls"),
)
_TOKEN_ID = Range(int, 0, 2**31 - 1)


@dataclass(frozen=True, slots=True)
class Inputs:
    """Build one with `Inputs.parse`."""

    prompt: str = ""
    messages: list[dict[str, Any]] | None = None
    system_prompt: str | None = None
    prompt_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    max_tokens: int = 512
    min_tokens: int = 0
    temperature: float = 0.7
    top_p: float = 0.95
    top_k: int = 0
    length_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    json_schema: dict[str, Any] | None = None
    tools: Tools | None = None
    prompt_ids: tuple[int, ...] | None = None
    add_bos: bool | None = None
    logprobs: int | None = None  # how many alternatives to give beside each token's own
    prompt_logprobs: bool = False
    log_performance_metrics: bool = False
    has_images: bool = field(default=False, metadata={"derived": True})
    text_bytes: int = field(default=0, metadata={"derived": True})

    @classmethod
    def parse(cls, given: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> "Inputs":
        """Check a caller's inputs. One that is missing or None takes its default."""
        for name in given.keys() - NAMES:
            raise InvalidArgument(f"Unknown input {brief(name)}. {suggest(name, NAMES)}", name)
        values = {name: value for name, value in given.items() if value is not None}
        for name in values.keys() & _NUMBERS:
            values[name] = _NUMBERS[name].check(name, values[name])
        for name in values.keys() & _FLAGS:
            if not isinstance(values[name], bool):
                raise InvalidArgument(f"{name} must be true or false.", name)
        _merge_aliases(values)
        _read_stops(values)
        _read_prompt(values)
        if (schema := values.pop("json_schema", "")) != "":
            values["json_schema"] = read_schema(schema)
        choice, parallel = (
            values.pop("tool_choice", "") or "auto",
            values.pop("parallel_tool_calls", True),
        )
        tools = values["tools"] = Tools.read(values.get("tools", ()), choice, parallel)
        if "json_schema" in values or (tools and tools.forced):
            _check_schema_can_end(values)
        return cls(**{**(defaults or {}), **values})


NAMES = frozenset(
    {item.name for item in fields(Inputs) if not item.metadata}
    | {
        "image",
        "stop_sequences",
        "max_new_tokens",
        "min_new_tokens",
        "tool_choice",
        "parallel_tool_calls",
    }
)


def split_stops(text: str) -> tuple[str, ...]:
    return tuple(filter(None, text.split(",")))


def check_stops(name: str, stops: object) -> tuple[str, ...]:
    if not isinstance(stops, list | tuple):
        raise InvalidArgument(f"{name} must be a list of strings, not {brief(stops)}.", name)
    limits.check_limit(name, len(stops), limits.MAX_STOPS, "stops")
    for stop in stops:
        limits.text_size(name, stop)
        limits.check_limit(name, len(stop), limits.MAX_STOP_CHARS, "characters in one stop")
    return tuple(filter(None, stops))


def check_token_ids(name: str, ids: object, limit: int) -> tuple[int, ...]:
    if not isinstance(ids, list | tuple):
        raise InvalidArgument(f"{name} must be a list of token ids, not {brief(ids)}.", name)
    limits.check_limit(name, len(ids), limit, "ids")
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) <= _TOKEN_ID.high:
        return tuple(ids)  # the usual case, at the speed of C
    return tuple(int(_TOKEN_ID.check(name, token_id)) for token_id in ids)


def _merge_aliases(values: dict[str, Any]) -> None:
    for name, alias, error in (
        ("max_tokens", "max_new_tokens", InvalidArgumentMaxTokens),
        ("min_tokens", "min_new_tokens", InvalidArgumentMinTokens),
    ):
        if alias in values:
            old = values.pop(alias)
            # -1 and 0 both mean no minimum.
            if max(values.setdefault(name, old), 0) != max(old, 0):
                raise error(
                    f"{name} is {brief(values[name])} but {alias}, its old name, is {brief(old)}. "
                    f"Send only {name}.",
                    name,
                )


def _read_stops(values: dict[str, Any]) -> None:
    if "stop" in values or "stop_sequences" in values:
        listed, joined = values.get("stop", ()), values.pop("stop_sequences", "")
        stops = check_stops("stop", [listed] if isinstance(listed, str) else listed)
        joined = split_stops(joined) if isinstance(joined, str) else joined
        values["stop"] = check_stops("stop", stops + check_stops("stop_sequences", joined))
    if "stop_token_ids" in values:
        ids = values["stop_token_ids"]
        values["stop_token_ids"] = check_token_ids("stop_token_ids", ids, limits.MAX_STOPS)


def _read_prompt(values: dict[str, Any]) -> None:
    size = sum(limits.text_size(name, values[name]) for name in _TEXTS if name in values)
    # Web forms send an empty list for a field left alone.
    if values.get("messages") == [] and values.get("prompt"):
        del values["messages"]
    if "messages" in values:
        for name in ("prompt", "prompt_template"):
            if values.get(name):
                raise ConflictingInputs(
                    f"messages goes through the model's chat template, so {name} would not be "
                    "used. Send one or the other.",
                    name,
                )
        size += limits.json_size("messages", values["messages"])
        values["messages"] = clean_messages(values["messages"])
        size -= sum(len(image["url"]) for image in images_in(values["messages"]))
    if (image := values.pop("image", "")) != "":
        _attach(image, values)
    count = len(list(images_in(values.get("messages"))))
    limits.check_limit("messages", count, limits.MAX_IMAGES, "images")
    values["has_images"] = count > 0
    if "prompt_ids" in values:
        if size or "messages" in values:
            raise ConflictingInputs("prompt_ids is a whole prompt. Send no other.", "prompt_ids")
        ids = check_token_ids("prompt_ids", values["prompt_ids"], limits.MAX_PROMPT_IDS)
        values["prompt_ids"], size = ids, len(ids)
    if "chat_template_kwargs" in values:
        variables = values["chat_template_kwargs"]
        if not isinstance(variables, dict):
            raise InvalidArgument("chat_template_kwargs must be an object.", "chat_template_kwargs")
        size += limits.json_size("chat_template_kwargs", variables)
        check_variables(variables)
    name = "messages" if "messages" in values else "prompt"
    limits.check_limit(name, size, limits.MAX_PROMPT_BYTES, "bytes")
    values["text_bytes"] = size


def _attach(image: object, values: dict[str, Any]) -> None:
    """Put the image before the text of the last user's turn."""
    if values.get("prompt_template"):
        raise ConflictingInputs(
            "An image goes through the model's chat template, so prompt_template would not be "
            "used. Send one or the other.",
            "prompt_template",
        )
    messages = values.setdefault(
        "messages", [{"role": "user", "content": values.pop("prompt", "")}]
    )
    turn = next((message for message in messages[::-1] if message["role"] == "user"), None)
    if turn is None:
        raise ConflictingInputs("An image needs a user's message to go with.", "image")
    parts = turn["content"]
    if isinstance(parts, str):
        parts = [{"type": "text", "text": parts}] if parts else []
    turn["content"] = [image_part(image), *parts]


def _check_schema_can_end(values: dict[str, Any]) -> None:
    # Once the JSON is complete the grammar allows only the end token.
    for name in ("min_tokens", "ignore_eos"):
        if values.get(name, 0) > 0:
            raise ConflictingInputs(
                f"A JSON schema decides where the reply ends, so {name} cannot be honoured. "
                "Send one or the other.",
                name,
            )
    values["min_tokens"] = 0
