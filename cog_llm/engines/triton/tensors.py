"""A request as tensors, under the names that this particular Triton model has.

Triton takes a key that matches no input as a request parameter, and ignores it. So an option is
supported only if the model's metadata lists its tensor.
https://github.com/triton-inference-server/server/blob/main/docs/protocol/extension_generate.md
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...errors import EngineStartFailed
from ...request.options import GRAMMARS, OPTIONS, SAMPLING
from ..base import EngineRequest
from ..capabilities import CHOSEN_TOKENS_ONLY, THROUGH_TOKEN_IDS, YES, Capabilities, Support

MODEL_NAME = "tensorrt_llm"

# The tensor of each option that needs one.
TENSORS = {
    **{name: name for name in (*SAMPLING, "seed", "min_tokens")},
    "top_k": "runtime_top_k",
    "top_p": "runtime_top_p",
    "logit_bias": "embedding_bias",
    "logprobs": "return_log_probs",
    "prompt_logprobs": "score_input",
    **dict.fromkeys(GRAMMARS, "guided_decoding_guide"),
}
# TensorRT-LLM 0.20 renamed two inputs.
_OLDER_NAMES = {"seed": "random_seed", "min_tokens": "min_length"}
_REQUIRED = ("input_ids", "input_lengths", "request_output_len", "streaming", "end_id")
_REQUIRED_TO_SAMPLE = frozenset({"runtime_top_k", "runtime_top_p", "seed"})

_XGRAMMAR = Support(needs="TensorRT-LLM 0.19 or later, with XGrammar's vocabulary file")
_SHARED = THROUGH_TOKEN_IDS | dict.fromkeys(
    ("temperature", "top_p", "top_k", "seed", "repetition_penalty", "min_tokens", "ignore_eos"), YES
)
TENSORRT_SUPPORTS = _SHARED | {
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "logit_bias"), YES),
    "logprobs": CHOSEN_TOKENS_ONLY,
    **dict.fromkeys(GRAMMARS, _XGRAMMAR),
}
OPENVINO_SUPPORTS = _SHARED | {
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), Support((-2, 2))),
    **dict.fromkeys(("min_p", "logprobs", "prompt_logprobs", *GRAMMARS), YES),
}


@dataclass(frozen=True, slots=True)
class TritonModel:
    """What a running Triton says of its model."""

    inputs: frozenset[str]
    is_openvino: bool
    has_grammars: bool

    @classmethod
    def read(cls, metadata: dict[str, Any], config: dict[str, Any]) -> "TritonModel":
        inputs = frozenset(item["name"] for item in metadata.get("inputs", ()))
        missing = [name for name in _REQUIRED if name not in inputs]
        if missing:
            raise EngineStartFailed(
                f"Triton has no model '{MODEL_NAME}' with the input '{missing[0]}'. It must serve "
                "TensorRT-LLM's engine model or this project's CPU model under that name."
            )
        values = {k: v.get("string_value", "") for k, v in config.get("parameters", {}).items()}
        has_grammars = values.get("guided_decoding_backend") == "xgrammar"
        has_grammars &= "guided_decoding_guide_type" in inputs
        if config.get("backend") == "tensorrtllm":  # which ignores the guide without this file
            has_grammars &= values.get("xgrammar_tokenizer_info_path", "")[:1] not in ("", "$")
        return cls(
            inputs,
            is_openvino=values.get("cog_llm_engine") == "openvino",
            has_grammars=has_grammars,
        )

    def narrow(self, stated: Capabilities) -> Capabilities:
        """Return the capabilities that this model's inputs leave."""
        supports = dict(OPENVINO_SUPPORTS if self.is_openvino else TENSORRT_SUPPORTS)
        for option in supports.keys() & TENSORS:
            needed = {TENSORS[option]}
            if option == "temperature":
                needed |= _REQUIRED_TO_SAMPLE
            for tensor in sorted(name for name in needed if not self._names(name)):
                supports[option] = Support(needs=f"a Triton model with the input '{tensor}'")
        if "logit_bias" in supports and not stated.limits.vocab_size:
            supports["logit_bias"] = Support(needs="the vocab_size in the model's config.json")
        met = frozenset([_XGRAMMAR.needs] if self.has_grammars else [])
        return replace(stated, supports=supports, met=met, writes_grammars=self.is_openvino)

    def body(
        self, request: EngineRequest, pad_id: int | None, vocab_size: int | None
    ) -> dict[str, Any]:
        """Return the JSON for `generate_stream`."""
        tensors = _sampling(request) | {
            "input_ids": list(request.prompt_ids),
            "input_lengths": len(request.prompt_ids),
            "request_output_len": request.max_tokens,
            "streaming": True,
            "exclude_input_in_output": True,
            "pad_id": pad_id,
            "end_id": next(iter(request.end_ids), None),
            "min_tokens": request.min_tokens or None,
            "return_log_probs": request.logprobs is not None or None,
            "num_top_log_probs": request.logprobs or None,
            "score_input": request.scores or None,
            "guided_decoding_guide_type": request.grammar and request.grammar.kind,
            "guided_decoding_guide": request.grammar and request.grammar.text,
        }
        biases = request.sampling.logit_bias
        if biases:  # as a value for every token of the vocabulary
            dense = [0.0] * (vocab_size or 0)
            for token_id, bias in biases.items():
                dense[token_id] = bias
            tensors["embedding_bias"] = dense
        # TensorRT-LLM would obey these before min_tokens. Unsent, they still end the reply
        # when we see them.
        others = list(request.end_ids[1:])
        if others and (self.is_openvino or not request.min_tokens):
            tensors["stop_words_list"] = [*others, *range(1, len(others) + 1)]
        given = {name: value for name, value in tensors.items() if value is not None}
        return {known: value for name, value in given.items() for known in self._names(name)}

    def _names(self, name: str) -> frozenset[str]:
        """Return the names that the model has for a tensor. Of two, it reads the one it knows."""
        return self.inputs & {name, _OLDER_NAMES.get(name, name)}


def _sampling(request: EngineRequest) -> dict[str, Any]:
    values: Mapping[str, Any] = {name: getattr(request.sampling, name) for name in SAMPLING}
    tensors = {TENSORS[n]: value for n, value in values.items() if value != OPTIONS[n].neutral}
    if request.sampling.greedy:
        return tensors | {"runtime_top_k": 1}
    # With neither top-k nor top-p, TensorRT-LLM is greedy whatever the temperature.
    return {"runtime_top_k": 0, "runtime_top_p": 1.0, "seed": request.seed} | tensors
