"""What the user asked of a job, apart from the settings."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..config import Settings
from ..errors import InvalidArgument
from ..request.merging import merged
from ..system.log import logger
from .index import Selection
from .plain import Columns, PlainForm
from .presets import PRESETS, PROMPT_COLUMN, Preset
from .reading.records import Object, loose
from .reading.source import Location, RowSource
from .rows import Form, first_cells
from .template import Template


@dataclass(frozen=True, slots=True)
class JobOptions:
    location: Location
    output: Path
    inputs: Object = field(default_factory=dict)
    given_columns: Columns = field(default_factory=Columns)
    selection: Selection = field(default_factory=Selection)
    preset_name: str | None = None
    export: Path | None = None
    first_rules: bool = False  # the job began under the first release, and goes on as it began

    def __post_init__(self) -> None:
        if self.export and not self.preset:
            raise InvalidArgument("--export writes what an evaluator reads. Give --preset too.")

    @property
    def preset(self) -> Preset | None:
        return PRESETS[self.preset_name] if self.preset_name else None

    @property
    def columns(self) -> Columns:
        columns = self.given_columns
        if columns.template and self.first_rules:
            columns = replace(columns, template=Template(columns.template.text, first_rules=True))
        if self.preset and not (columns.prompt or columns.template):
            columns = replace(columns, prompt=PROMPT_COLUMN)
        if self.preset and self.export:
            columns = replace(columns, also_needed=(PROMPT_COLUMN, *self.preset.columns))
        return columns

    def shared_inputs(self, settings: Settings) -> Object:
        """Those of -i, over a preset's. As in every front end, the deployment's beat our own."""
        sampling = self.preset.sampling if self.preset and not self.first_rules else {}
        return merged(
            {n: v for n, v in sampling.items() if n not in settings.defaults}, self.inputs
        )

    def log_preset(self, settings: Settings) -> None:
        if not self.preset:
            return
        sampling = self.preset.sampling
        name = f"--preset {self.preset_name}"
        own = ", ".join(f"{key}={value:g}" for key, value in sampling.items())
        if self.first_rules:
            logger.warning("This job goes on as it began. In a new job, %s sets %s.", name, own)
            return
        logger.info("%s sets %s, unless -i or a column says otherwise.", name, own)
        for key, value in merged(settings.defaults, self.inputs).items():
            if key not in self.inputs and value != sampling.get(key, value):
                logger.warning("The deployment's %s=%s replaces the preset's.", key, value)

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
        defaults = {n: value for n, value in self.shared_inputs(settings).items() if n != "seed"}
        columns = self.columns
        if columns.template:
            columns = replace(columns, template=columns.template.knowing(first_cells(source)))
        if columns == Columns() and first_cells(source).keys() >= {"custom_id", "body"}:
            from .openai_lines import OpenAiForm

            return OpenAiForm(defaults)
        if self.preset and self.preset.stop:
            deployed = () if "stop_sequences" in defaults else settings.stop_sequences
            defaults["stop"] = [*self.preset.stop, *defaults.get("stop", deployed)]
            defaults.setdefault("include_stop_str_in_output", True)
        return PlainForm(
            columns,
            defaults,
            input_names,
            is_table=source.is_table,
            shows_model_input=bool(self.preset and self.preset.needs_model_input),
        )
