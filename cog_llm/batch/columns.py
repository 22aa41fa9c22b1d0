"""What each column of plain rows means: the prompt, the id, an input, or data to copy."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..config.values import typed_input
from ..errors import InvalidArgument, brief
from ..request.options import SAMPLES, TYPES
from .reading.records import column_key, unformatted
from .template import Template

PROMPTS = ("prompt", "messages")
# Tokenised data sets keep prompt_ids beside the text.
INPUT_NAMES = frozenset({*TYPES, "n"} - {"prompt_ids"})

# Each input, with the names that other programs have for it.
_OTHER_NAMES = {
    "system_prompt": "system system_message system_instruction system_instructions system_msg "
    "sys_prompt developer developer_message instructions preamble",
    "max_tokens": "max_completion_tokens max_output_tokens max_tokens_to_sample max_gen_toks "
    "max_gen_len max_length max_len num_predict n_predict",
    "min_tokens": "min_length",
    "temperature": "temp",
    "json_schema": "response_format response_schema output_schema schema",
    "stop": "stops stop_words stop_strings stop_sequence until",
    "stop_token_ids": "stop_ids eos_token_id eos_token_ids",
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
_INPUT_BY_NAME = {other: name for name, others in _OTHER_NAMES.items() for other in others.split()}
_INPUT_BY_NAME |= {name: name for name in INPUT_NAMES - {"prompt"}}
# Without underscores, so that maxTokens is found too.
_INPUT_BY_NAME = {other.replace("_", ""): name for other, name in _INPUT_BY_NAME.items()}
_UNSUPPORTED = """
    model do_sample num_beams best_of typical_p no_repeat_ngram_size bad_words suffix echo
    verbosity grammar guided_grammar chat_template truncate_prompt_tokens
""".split()  # noqa: SIM905
_BUNDLES = """
    params parameters options body extra_body sampling_params generation_config generation_kwargs
    gen_kwargs inference_args
""".split()  # noqa: SIM905
# Counts, ids and copies, as data sets and our own output have them, resemble inputs by chance.
_PLAINLY_DATA = re.compile(r"(completion|output|n|num)_tokens|input_.*|.*_ids?")


@dataclass(frozen=True, slots=True)
class Columns:
    """The columns that flags name. Names match whatever their case and spacing."""

    id: str | None = None
    prompt: str | None = None
    template: Template | None = None
    inputs: Mapping[str, str] = field(default_factory=dict)  # each with the input that it sets
    data: tuple[str, ...] = ()
    exported: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for key in self.inputs.keys() & set(map(column_key, self.data)):
            raise InvalidArgument(f"--input-column and --data-column both name {brief(key)}.")

    @property
    def names_prompt(self) -> bool:
        """Whether a flag says where the prompt is. Such a file was not written for cog-llm."""
        return bool(self.prompt or self.template)

    @property
    def for_prompt(self) -> list[str]:
        if self.template:
            return self.template.columns
        return [self.prompt] if self.prompt else list(PROMPTS)

    @property
    def required(self) -> list[list[str]]:
        """Lists of names. The input must have one of each."""
        prompt = [f.columns for f in self.template.fields] if self.template else [self.for_prompt]
        others = (self.id, *self.inputs, *self.data, *self.exported)
        return prompt + [[name] for name in others if name]

    def input_columns(self, names: frozenset[str] = INPUT_NAMES) -> dict[str, str]:
        """Return each column that sets an input, with that input.

        Beside a `prompt` or `messages` column, a column with one of the `names` needs no flag.
        """
        if self.names_prompt:
            return dict(self.inputs)
        taken = set(map(column_key, (self.id or "id", *self.data)))
        return {name: name for name in sorted(names - taken)} | dict(self.inputs)


def advice_for(key: str, example: object) -> str | None:
    """Say what to do about a column that looks meant as an input, but has no input's name."""
    if key in _UNSUPPORTED:
        return "No column can set that."
    if key in _BUNDLES and isinstance(example, dict):
        return "To set inputs, give each a key of its own in the row."
    squeezed = key.replace("_", "")[:100]
    close = difflib.get_close_matches(squeezed, _INPUT_BY_NAME.keys(), n=1, cutoff=0.85)
    if not close or (close[0] != squeezed and _PLAINLY_DATA.fullmatch(key)):
        return None
    if len(close[0]) < 5 and not squeezed.startswith(close[0]):
        return None  # short names resemble too many words, as seed does speed
    name = _INPUT_BY_NAME[close[0]]
    if name in PROMPTS or key == "response_format":
        return f"To use it, put its content in a column {name!r}."
    return f"To use it, rename it {name!r} or give --input-column {name}={key}."


def read_cell(name: str, cell: str) -> Any:
    """Type a table's cell as `-i` would, with numbers as spreadsheets write them."""
    kind = TYPES.get(name, SAMPLES).schema.get("type")
    text = unformatted(cell) if kind in ("integer", "number", "array") else str(cell)
    if kind == "integer" and re.fullmatch(r"\d{1,3}([.,]\d{3})+", text.strip()):
        raise InvalidArgument(f"{name} is {brief(text)}. Write it with digits alone.", name)
    if kind == "number" and re.fullmatch(r"-?(\d+,\d{1,2}|0,\d+)", text.strip()):
        text = text.replace(",", ".")
    return typed_input(name, text)


def read_value(name: str, value: Any) -> Any:
    """Type a JSON row's value. It may be a cell's text, as in our own output for a table."""
    kind = TYPES.get(name, SAMPLES).schema.get("type", "string")
    if not isinstance(value, str) or kind == "string":
        return value
    if name == "stop" and not re.match(r'\s*\[\s*"', value):
        return value
    return read_cell(name, value) if value.strip() else None
