"""The body of a request to /completion. Every option is stated, since its defaults are not ours."""

from ..base import EngineRequest
from ..servers.upstream import Object

_RANDOM_SEED = 2**32 - 1  # to the server
# Some builds parse even this route's text as a chat, and fail on a stray byte. Others ignore this.
_NO_PARSER = '{"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}'
_FIELDS = ["tokens", "content", "stop", "stop_type", "tokens_predicted", "completion_probabilities"]


def completion_body(request: EngineRequest, ebnf: str, context: int) -> Object:
    sampling = request.sampling
    banned = request.end_ids if request.min_tokens else ()
    biases: list[list[object]] = [[*pair] for pair in (sampling.logit_bias or {}).items()]
    # Each that is listed costs a pass over the vocabulary. The order is that of transformers.
    samplers = {
        "penalties": sampling.repetition_penalty != 1,
        "temperature": not sampling.greedy,
        "top_k": sampling.greedy or sampling.top_k,
        "top_p": sampling.top_p < 1,
        "min_p": sampling.min_p,
    }
    return {
        "prompt": list(request.prompt_ids),
        "n_predict": request.max_tokens,
        "return_tokens": True,
        "response_fields": _FIELDS,
        "samplers": [name for name, is_used in samplers.items() if is_used],
        "temperature": sampling.temperature or 1,
        "top_k": 1 if sampling.greedy else sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repeat_penalty": sampling.repetition_penalty,
        "repeat_last_n": context,
        **dict.fromkeys(("presence_penalty", "frequency_penalty", "mirostat"), 0),
        "seed": request.short_seed % _RANDOM_SEED,
        "ignore_eos": bool(banned) or not request.end_ids,
        "logit_bias": biases + [[token_id, False] for token_id in banned],
        "grammar": ebnf,
        "n_probs": 0 if request.logprobs is None else request.logprobs or 1,
        "stop": [],
        "chat_parser": _NO_PARSER,
    }
