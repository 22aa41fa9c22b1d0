"""The requests' JSON. These check its shape; ranges and limits are the pipeline's to check."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ...errors import InvalidArgument, UnsupportedOption, brief, suggest
from ...request.limits import MAX_CHOICES, MAX_PROMPTS, check_limit

Object = dict[str, Any]
# One error is enough, and a list may have millions.
Texts = Annotated[list[str], Field(fail_fast=True)]
Ids = Annotated[list[int], Field(fail_fast=True)]
Objects = Annotated[list[Object], Field(fail_fast=True)]

RAW_PROMPT: Object = {"prompt_template": "{prompt}", "system_prompt": ""}

# They label a request or tune how a provider serves it, and change nothing in the reply.
_HARMLESS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
_HARMLESS |= {"prompt_cache_key", "prompt_cache_retention"}
# No engine here honours these, so each passes only with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "logit_bias": ({},),
    "best_of": (1,),
    "suffix": ("",),
    "modalities": (["text"],),
    "min_p": (0,),
    "use_beam_search": (False,),
    "skip_special_tokens": (True,),
    "bad_words": ([],),
    **dict.fromkeys(("audio", "functions", "function_call", "web_search_options"), ()),
    **dict.fromkeys(("reasoning_effort", "verbosity", "prompt_logprobs", "chat_template"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "structured_outputs"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "allowed_token_ids"), ()),
}


class _Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {name: value for name, value in given.items() if value is not None}
        for name in kept.keys() - cls.model_fields.keys() - _HARMLESS:
            if name not in _UNSUPPORTED:
                hint = suggest(name, cls.model_fields)
                raise InvalidArgument(f"Unknown parameter {brief(name)}. {hint}", name[:100])
            if kept[name] not in _UNSUPPORTED[name]:
                raise UnsupportedOption(f"This server cannot honour {name}. Leave it out.", name)
        return kept


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(BaseModel):
    schema_: Object = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def wanted_schema(self) -> Object | None:
        if self.type == "json_object":
            return {"type": "object", "additionalProperties": True}
        if self.type == "json_schema" and self.json_schema is None:
            raise InvalidArgument("response_format needs json_schema.schema.", "response_format")
        return self.json_schema.schema_ if self.json_schema and self.type != "text" else None


class SamplingBody(_Body):
    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    length_penalty: float | None = None
    stop: str | Texts | None = None
    stop_token_ids: Ids | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None

    _NOT_INPUTS: ClassVar = {"model", "n", "stream", "stream_options", "response_format"}

    def sampling_inputs(self) -> Object:
        names = SamplingBody.model_fields.keys() - self._NOT_INPUTS
        inputs = {name: getattr(self, name) for name in names}
        return inputs | {"json_schema": self.response_format.wanted_schema()}


class ChatBody(SamplingBody):
    messages: Objects
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Objects | None = None
    tool_choice: Literal["auto", "none", "required"] | Object | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Object = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def inputs(self) -> Object:
        if self.top_logprobs and not self.logprobs:
            raise InvalidArgument("top_logprobs needs `logprobs: true`.", "top_logprobs")
        inputs = self.sampling_inputs()
        if self.max_completion_tokens is not None:
            inputs["max_tokens"] = self.max_completion_tokens
        switches = self.model_fields_set & {"add_generation_prompt", "continue_final_message"}
        return inputs | {
            "messages": self.messages,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "chat_template_kwargs": self.chat_template_kwargs
            | {name: getattr(self, name) for name in switches},
        }


class CompletionBody(SamplingBody):
    prompt: str | Ids | Texts | Annotated[list[Ids], Field(fail_fast=True)]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool | None = None

    @property
    def echoes_only(self) -> bool:
        return self.echo and self.max_tokens == 0

    def inputs_by_prompt(self) -> list[Object]:
        prompts: Any = self.prompt
        if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
            prompts = [prompts]
        shared = self.sampling_inputs() | {
            "logprobs": self.logprobs,
            "prompt_logprobs": self.echo and self.logprobs is not None,
        }
        if self.echoes_only:
            shared["max_tokens"] = 1  # engines need one; it is not shown
        check_limit("prompt", len(prompts) * self.n, MAX_PROMPTS, "choices in all")
        raw = RAW_PROMPT | {"add_bos": self.add_special_tokens}
        return [
            shared
            | (raw | {"prompt": prompt} if isinstance(prompt, str) else {"prompt_ids": prompt})
            for prompt in prompts
        ]


class RulerBody(_Body):
    """What NVIDIA's RULER client sends, with the defaults of its own server."""

    prompts: Annotated[Texts, Field(min_length=1, max_length=MAX_PROMPTS)]
    tokens_to_generate: int = 64
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    random_seed: int = 0
    repetition_penalty: float = 1.2
    stop_words_list: str | Texts = ""
    max_attention_window_size: int | None = None

    def inputs_by_prompt(self) -> list[Object]:
        shared = RAW_PROMPT | {
            "add_bos": False,
            "max_tokens": self.tokens_to_generate,
            "seed": self.random_seed,
            "stop_sequences": self.stop_words_list,
        }
        shared |= self.model_dump(include={"temperature", "top_k", "top_p", "repetition_penalty"})
        return [shared | {"prompt": prompt} for prompt in self.prompts]
