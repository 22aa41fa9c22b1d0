"""A request's inputs, checked once for every front end: each alone, then against the others."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .. import limits
from ..errors import (
    ChatTemplateError,
    ConflictingInputs,
    InvalidArgument,
    InvalidArgumentMaxTokens,
    InvalidArgumentMinTokens,
    UnsupportedOption,
    brief,
    suggest,
)
from ..structured_output.schemas import ANY_OBJECT, read_schema
from ..text.chat_template.encoder import check_variables
from .images import image_part, images_in
from .messages import clean_messages
from .options import (
    ALIASES,
    GRAMMARS,
    OPTIONS,
    SAMPLING,
    STRUCTURED_OUTPUTS,
    TYPES,
    Options,
    SamplingParams,
)
from .tools import Tools
from .values import check_stops

Values = dict[str, Any]

_DEFAULTS = {name: option.default for name, option in OPTIONS.items() if option.default is not None}
_GREEDY = {"temperature": 0.0} | {
    n: option.neutral for n, option in OPTIONS.items() if option.filters
}
_ASKS_THE_ENGINE = {n: option.neutral for n, option in OPTIONS.items() if not option.any_engine}
# Options that transformers and vLLM take beside a chat template's variables.
SWITCHES = ("add_generation_prompt", "continue_final_message")
_DISAGREEMENTS = {"max_tokens": InvalidArgumentMaxTokens, "min_tokens": InvalidArgumentMinTokens}
# Below these, 32-bit arithmetic breaks down, and the result is the likeliest token anyway.
_MIN_TEMPERATURE = 1e-5
MIN_TOP_P = 1e-9


@dataclass(frozen=True, slots=True)
class Inputs(Options):
    """Options with one way to say each thing. Build one with `Inputs.parse`."""

    text_bytes: int = 0
    asked: tuple[str, ...] = ()  # the options that are not neutral and need the engine
    defaulted: Collection[str] = ()  # those that the caller left to a default
    chosen: Collection[str] = ()  # those that the caller or `defaults` set

    @classmethod
    def parse(cls, given: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> "Inputs":
        """Check a caller's inputs. One that is missing or None takes its default."""
        values = resolve_aliases(given)
        if "stop_sequences" in values:
            stops = values.get("stop", ()) + values.pop("stop_sequences")
            values["stop"] = check_stops("stop", stops)
        _read_prompt(values)
        _read_constraints(values)
        defaulted = (defaults or {}).keys() - values.keys()
        chosen = defaulted | values.keys()
        values = {**_DEFAULTS, **(defaults or {}), **values}
        _normalise(values)
        asked = [n for n, value in values.items() if value != _ASKS_THE_ENGINE.get(n, value)]
        return cls(**values, asked=tuple(asked), defaulted=defaulted, chosen=chosen)

    @property
    def sampling(self) -> SamplingParams:
        return SamplingParams(**{name: getattr(self, name) for name in SAMPLING})

    @property
    def template_variables(self) -> Values:
        variables = dict(self.chat_template_kwargs or {})
        if self.continue_final_message:
            variables["continue_final_message"] = self.continue_final_message
        if not self.add_generation_prompt:
            variables["add_generation_prompt"] = False
        return variables

    @property
    def reasoning_budget(self) -> int | None:
        return 0 if self.reasoning_effort == "none" else self.max_reasoning_tokens

    def demands(self) -> Iterator[tuple[str, Any]]:
        """The options, with their values, that the engine must support."""
        for name in self.asked:
            if not (name == "seed" and self.greedy):
                yield name, getattr(self, name)
        if self.tools and self.tools.forced:
            yield "json_schema", True


def check_names(given: Mapping[str, Any]) -> None:
    for name in given.keys() - TYPES.keys():
        raise InvalidArgument(f"Unknown input {brief(name)}. {suggest(name, TYPES)}", str(name))


def resolve_aliases(given: Mapping[str, Any]) -> Values:
    """Each value checked alone, under its option's own name."""
    check_names(given)
    values = {n: TYPES[n].check(n, value) for n, value in given.items() if value is not None}
    spelt = [(ALIASES[other][0], other, values.pop(other)) for other in ALIASES.keys() & values]
    for name, other, value in sorted(spelt):
        if not name:
            inner = _structured_output(value)
            if inner is None:
                continue
            name, value = inner
        kept = values.setdefault(name, value)
        if kept != value and (kept, value) not in ((0, -1), (-1, 0)):  # both mean no minimum
            raise _DISAGREEMENTS.get(name, ConflictingInputs)(
                f"{name} is {brief(kept)} but {other}, another name for it, is {brief(value)}. "
                f"Send only {name}.",
                name,
            )
    return values


def _structured_output(given: Values) -> tuple[str, Any] | None:
    """vLLM's client libraries send its other keys too, as null or false."""
    asked = {key: value for key, value in given.items() if value is not None and value is not False}
    if asked.pop("json_object", None):
        asked.setdefault("json", ANY_OBJECT)
    for key in asked.keys() - STRUCTURED_OUTPUTS.keys():
        raise UnsupportedOption(
            f"structured_outputs cannot have {brief(key)}. {suggest(key, STRUCTURED_OUTPUTS)}",
            "structured_outputs",
        )
    if len(asked) > 1:
        raise ConflictingInputs("structured_outputs takes one of its keys.", "structured_outputs")
    for key, value in asked.items():
        name = STRUCTURED_OUTPUTS[key]
        return name, TYPES[name].check(name, value)
    return None


def _read_prompt(values: Values) -> None:
    texts = ("prompt", "system_prompt", "prompt_template")
    size = sum(limits.text_size(name, values[name]) for name in texts if name in values)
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
    image = values.get("image", "")
    if image != "":
        _attach(image, values)
    count = len(list(images_in(values.get("messages"))))
    limits.check_limit("messages", count, limits.MAX_IMAGES, "images")
    values["image"] = count > 0
    if "prompt_ids" in values:
        if size or "messages" in values:
            raise ConflictingInputs("prompt_ids is a whole prompt. Send no other.", "prompt_ids")
        for name in SWITCHES:
            if values.get(name) not in (None, OPTIONS[name].neutral):
                raise ConflictingInputs(f"{name} needs messages, not prompt_ids.", name)
        size = len(values["prompt_ids"])
    variables = values.pop("chat_template_kwargs", None)
    if variables:
        size += limits.json_size("chat_template_kwargs", variables)
        check_variables(variables)
        for name in variables.keys() & SWITCHES:
            values.setdefault(name, variables[name])
        values["chat_template_kwargs"] = {
            name: value for name, value in variables.items() if name not in SWITCHES
        } or None
    if all(map(values.get, SWITCHES)):
        raise ChatTemplateError(f"Only one of {' and '.join(SWITCHES)} can be true.", SWITCHES[0])
    name = "messages" if "messages" in values else "prompt"
    limits.check_limit(name, size, limits.MAX_PROMPT_BYTES, "bytes")
    values["text_bytes"] = size


def _attach(image: object, values: Values) -> None:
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


def _read_constraints(values: Values) -> None:
    if values.get("reasoning_effort") == "":
        del values["reasoning_effort"]
    schema = values.pop("json_schema", "")
    if schema != "":
        values["json_schema"] = read_schema(schema)
    choice = values.get("tool_choice") or "auto"
    parallel = values.get("parallel_tool_calls", True)
    tools = values["tools"] = Tools.read(values.get("tools", ()), choice, parallel)
    asked = [name for name in GRAMMARS if values.get(name, "") != ""]
    # A schema can make room for a call. A regex cannot.
    rivals = asked + ["tools"] * bool(tools and tools.allowed and asked != ["json_schema"])
    if len(rivals) > 1:
        raise ConflictingInputs(
            f"{rivals[0]} and {rivals[1]} both decide the form of the reply. Send one.", rivals[1]
        )
    if asked or (tools and tools.forced):
        # Once the reply is complete, the grammar allows only the end token.
        for name in ("min_tokens", "ignore_eos"):
            if values.get(name, 0) > 0:
                raise ConflictingInputs(
                    f"{rivals[0]} decides where the reply ends, so {name} cannot be honoured. "
                    "Send one or the other.",
                    name,
                )
        values["min_tokens"] = 0


def _normalise(values: Values) -> None:
    values["min_tokens"] = max(values.get("min_tokens", 0), 0)
    if values.get("max_reasoning_tokens") == -1:
        values["max_reasoning_tokens"] = None
    values["top_k"] = max(values.get("top_k", 0), 0)
    values["top_p"] = max(values["top_p"], MIN_TOP_P) if values["top_p"] else 1.0
    if values["temperature"] < _MIN_TEMPERATURE or values["top_k"] == 1:
        values |= _GREEDY
