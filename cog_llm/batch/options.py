"""What the user asked of a job, apart from the settings."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..config import Settings
from ..errors import InvalidArgument
from .index import Selection
from .plain import Columns, PlainForm
from .presets import PRESETS, PROMPT_COLUMN, Preset
from .reading.records import Object, loose
from .reading.source import Location, RowSource
from .rows import Form, first_cells


@dataclass(frozen=True, slots=True)
class JobOptions:
    location: Location
    output: Path
    inputs: Object = field(default_factory=dict)
    given_columns: Columns = field(default_factory=Columns)
    selection: Selection = field(default_factory=Selection)
    preset_name: str | None = None
    export: Path | None = None

    def __post_init__(self) -> None:
        if self.export and not self.preset:
            raise InvalidArgument("--export writes what an evaluator reads. Give --preset too.")

    @property
    def preset(self) -> Preset | None:
        return PRESETS[self.preset_name] if self.preset_name else None

    @property
    def columns(self) -> Columns:
        columns = self.given_columns
        if self.preset and not (columns.prompt or columns.template):
            columns = replace(columns, prompt=PROMPT_COLUMN)
        if self.preset and self.export:
            columns = replace(columns, also_needed=(PROMPT_COLUMN, *self.preset.columns))
        return columns

    def layout(self, form: Form) -> Object:
        """How rows become requests."""
        columns = self.given_columns
        return {
            "the form of the rows": form.name,
            "--preset": self.preset_name,
            "--id-column": columns.id and loose(columns.id),
            "--prompt-column": columns.prompt and loose(columns.prompt),
            "--template": columns.template and columns.template.text,
            "--data-column": sorted(map(loose, columns.data)),
        }

    def form(self, source: RowSource, settings: Settings, input_names: Collection[str]) -> Form:
        defaults = {name: value for name, value in self.inputs.items() if name != "seed"}
        if self.columns == Columns() and first_cells(source).keys() >= {"custom_id", "body"}:
            from .openai_lines import OpenAiForm

            return OpenAiForm(defaults)
        if self.preset and self.preset.stop:
            deployed = () if "stop_sequences" in defaults else settings.stop_sequences
            defaults["stop"] = [*self.preset.stop, *defaults.get("stop", deployed)]
            defaults.setdefault("include_stop_str_in_output", True)
        return PlainForm(
            self.columns,
            defaults,
            input_names,
            is_table=source.is_table,
            shows_model_input=bool(self.preset and self.preset.needs_model_input),
        )
