"""Telling the user of columns that are only copied, though they look meant to do more."""

import difflib
from collections.abc import Collection, Iterable

from ..errors import brief
from .overrides import NAMES

_LISTED = 20
# Each input, with the names that other programs have for it.
_ELSEWHERE = {
    "system_prompt": "system system_message system_instruction system_instructions system_msg "
    "sys_prompt developer developer_message instructions preamble",
    "max_tokens": "max_completion_tokens max_output_tokens max_tokens_to_sample max_gen_toks "
    "max_gen_len max_length max_len num_predict n_predict",
    "min_tokens": "min_length",
    "temperature": "temp",
    "json_schema": "response_format response_schema output_schema schema",
    "stop": "stops stop_words stop_strings stop_sequence until",
    "n": "num_return_sequences num_samples num_outputs candidate_count",
    "seed": "random_seed",
    "repetition_penalty": "repeat_penalty",
    "tools": "functions",
    "tool_choice": "function_call",
    "logprobs": "top_logprobs",
    "messages": "conversation conversations chat_history history",
    "image": "image_url image_path images",
    "lora": "adapter",
    "reasoning_effort": "effort enable_thinking",
    "max_reasoning_tokens": "thinking_budget",
}
_NO_SUCH_INPUT = """
    model prompt_ids do_sample num_beams best_of typical_p no_repeat_ngram_size bad_words suffix
    echo verbosity grammar guided_grammar chat_template truncate_prompt_tokens
""".split()  # noqa: SIM905
_BUNDLES = """
    params parameters options body extra_body sampling_params generation_config generation_kwargs
    gen_kwargs inference_args
""".split()  # noqa: SIM905
_MEANT = {other: name for name, others in _ELSEWHERE.items() for other in others.split()}
_MEANT |= {name: name for name in NAMES}
_MEANT = {other.replace("_", ""): name for other, name in _MEANT.items()}  # as in maxTokens


def advice(key: str, example: object, inputs: Collection[str]) -> str | None:
    """For the column with this loose name, in a job where only `inputs` can be set by a column."""
    if key in _NO_SUCH_INPUT:
        return "No column can set that."
    if key in _BUNDLES and isinstance(example, dict):
        return "To set inputs, give each a key of its own in the row."
    squeezed = key.replace("_", "")[:100]
    close = difflib.get_close_matches(squeezed, _MEANT.keys(), n=1, cutoff=0.85)
    if not close or (len(close[0]) < 5 and not squeezed.startswith(close[0])):
        return None  # short names resemble too many words, as seed does speed
    name = _MEANT[close[0]]
    if name in inputs:
        return f"Did you mean {name!r}?"
    return "This job does not read it as an input." if key in NAMES else None


def listed(names: Iterable[str]) -> str:
    shown = [brief(name, 30) for name in names]
    more = f" and {len(shown) - _LISTED:,} more" if len(shown) > _LISTED else ""
    return ", ".join(shown[:_LISTED]) + more
