"""A request as tensors, under the names that this particular Triton model has.

Triton takes a key that matches no input as a request parameter, and ignores it. So an option is
only ever sent under a name that the model's metadata lists.
"""

from dataclasses import dataclass
from typing import Any

from ...errors import EngineStartFailed, UnsupportedOption
from ..base import Request

MODEL_NAME = "tensorrt_llm"

# TensorRT-LLM 0.20 renamed two inputs.
_OLDER_NAMES = {"seed": "random_seed", "min_tokens": "min_length"}
_REQUIRED = ("input_ids", "input_lengths", "request_output_len", "streaming")
# The inputs that users know by another name.
_OPTIONS = {
    "runtime_top_k": "top_k",
    "runtime_top_p": "top_p",
    "len_penalty": "length_penalty",
    "return_log_probs": "logprobs",
    "guided_decoding_guide": "json_schema",
    "guided_decoding_guide_type": "json_schema",
}
_OPENVINO_PENALTY = 2


@dataclass(frozen=True, slots=True)
class Dialect:
    inputs: frozenset[str] = frozenset()
    is_openvino: bool = False
    has_grammars: bool = False
    context_length: int | None = None

    @classmethod
    def learn(cls, metadata: dict[str, Any], config: dict[str, Any]) -> "Dialect":
        inputs = frozenset(item["name"] for item in metadata.get("inputs", ()))
        if missing := [name for name in _REQUIRED if name not in inputs]:
            raise EngineStartFailed(
                f"Triton has no model '{MODEL_NAME}' with the input '{missing[0]}'. It must serve "
                "TensorRT-LLM's engine model or this project's CPU model under that name."
            )
        values = {k: v.get("string_value", "") for k, v in config.get("parameters", {}).items()}
        has_grammars = values.get("guided_decoding_backend") == "xgrammar"
        if config.get("backend") == "tensorrtllm":  # which ignores the guide without this file
            has_grammars &= values.get("xgrammar_tokenizer_info_path", "")[:1] not in ("", "$")
        return cls(
            inputs,
            is_openvino=values.get("cog_llm_engine") == "openvino",
            has_grammars=has_grammars,
            context_length=int(values.get("cog_llm_context_length") or 0) or None,
        )

    @property
    def sends_end_token(self) -> bool:
        return self.is_openvino

    def check(self, request: Request) -> None:
        if request.json_schema is not None and not self.has_grammars:
            raise UnsupportedOption(
                "This engine was started without grammar support, so it cannot enforce "
                "json_schema. Remove it, or see 'JSON output' in the docs.",
                "json_schema",
            )
        if request.scores and "score_input" not in self.inputs:
            raise UnsupportedOption(
                "This engine gives only the log-prob of each generated token: no alternatives "
                "(top_logprobs), and none for the prompt (echo). Ask for 0 alternatives.",
                "logprobs",
            )
        for name in ("presence_penalty", "frequency_penalty"):
            if self.is_openvino and abs(getattr(request.sampling, name)) > _OPENVINO_PENALTY:
                raise UnsupportedOption(f"The CPU engine takes a {name} from -2 to 2.", name)
        for name in self._options(request):
            if not self._names(name):
                option = _OPTIONS.get(name, name)
                raise UnsupportedOption(
                    f"This Triton model has no input '{name}', so {option} cannot be honoured. "
                    "Leave it out.",
                    option,
                )

    def body(self, request: Request, pad_id: int | None) -> dict[str, Any]:
        tensors = self._options(request) | {
            "input_ids": list(request.prompt_ids),
            "input_lengths": len(request.prompt_ids),
            "request_output_len": request.max_tokens,
            "streaming": True,
            "exclude_input_in_output": True,
        }
        if pad_id is not None:
            tensors["pad_id"] = pad_id
        # TensorRT-LLM would obey these before min_tokens. Unsent, they still end the reply
        # when we see them.
        others = list(request.end_ids[1:])
        if others and (self.is_openvino or not request.min_tokens):
            tensors["stop_words_list"] = [*others, *range(1, len(others) + 1)]
        return {known: value for name, value in tensors.items() for known in self._names(name)}

    def _names(self, name: str) -> frozenset[str]:
        """Both, where a model declares both: its backend then reads the one it knows."""
        return self.inputs & {name, _OLDER_NAMES.get(name, name)}

    def _options(self, request: Request) -> dict[str, Any]:
        """The tensors without which the reply would not be the one asked for."""
        sampling = request.sampling
        tensors: dict[str, Any] = {"runtime_top_k": 1}
        if not sampling.greedy:
            # With neither top-k nor top-p, TensorRT-LLM is greedy whatever the temperature.
            tensors = {
                "temperature": sampling.temperature,
                "runtime_top_k": sampling.top_k,
                "runtime_top_p": sampling.top_p,
                "seed": sampling.seed,
            }
        for name, value, neutral in (
            ("end_id", next(iter(request.end_ids), None), None),
            ("min_tokens", request.min_tokens, 0),
            ("presence_penalty", sampling.presence_penalty, 0),
            ("frequency_penalty", sampling.frequency_penalty, 0),
            ("repetition_penalty", sampling.repetition_penalty, 1),
            ("len_penalty", sampling.length_penalty, 1),
            ("return_log_probs", request.logprobs is not None, False),
            ("score_input", request.scores, False),
            ("num_top_log_probs", request.logprobs or 0, 0),
            ("guided_decoding_guide_type", request.json_schema and "json_schema", None),
            ("guided_decoding_guide", request.json_schema, None),
        ):
            if value != neutral:
                tensors[name] = value
        return tensors
