"""Evaluation sets: their columns, their settings, and the JSON that their evaluators read."""

import json
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from .reading.records import Object

PROMPT_COLUMN = "instruction"


@dataclass(frozen=True, slots=True)
class Preset:
    keys: tuple[str, ...]  # of an exported item, in order
    columns: tuple[str, ...]  # the keys that are copied from the row
    max_tokens: int = 2048
    constants: Object = field(default_factory=dict)
    stop: tuple[str, ...] = ()  # kept in the output
    lists_samples: bool = False

    @property
    def needs_model_input(self) -> bool:
        return "model_input" in self.keys

    @property
    def sampling(self) -> Object:
        """The inputs that it sets, as GitHub's Re-Align/URIAL and allenai/CommonGen-Eval do."""
        return {"temperature": 0.0, "top_p": 1.0, "max_tokens": self.max_tokens}

    def export(self, results: Iterable[Object], generator: str) -> Iterator[bytes]:
        """Yield what `json.dump(items, indent=2)` would write, an item at a time."""
        lead = "[\n"
        for result in results:
            texts = [text.rstrip() for text in result["output"]]
            values = result | self.constants
            values |= {"output": texts if self.lists_samples else texts[0], "generator": generator}
            item = json.dumps({key: values.get(key) for key in self.keys}, indent=2)
            yield (lead + textwrap.indent(item, "  ")).encode()
            lead = ",\n"
        yield b"[]\n" if lead == "[\n" else b"\n]\n"


_ANSWER = (PROMPT_COLUMN, "output", "generator")
PRESETS = {
    "alpaca_eval": Preset((*_ANSWER, "dataset", "model_input"), columns=("dataset",)),
    "just_eval": Preset(
        ("id", *_ANSWER, "dataset", "source_id", "datasplit", "model_input"),
        columns=("dataset", "source_id"),
        constants={"datasplit": "just_eval"},
    ),
    "commongen": Preset(
        (*_ANSWER, "id", "concept_set"),
        columns=("concept_set",),
        max_tokens=128,
        stop=(".",),
        lists_samples=True,
    ),
}
