"""The predictor that a folder's `cog.yaml` names, or else the built-in one."""

import inspect
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cog.predictor import load_predictor_from_ref

from ..config import Settings
from ..config.files import parse_yaml, read_text
from ..errors import CogLLMError, InvalidConfig, InvalidPredictor
from ..system.package_data import PREDICTOR
from .defaults import check_defaults_agree
from .schema import input_schemas
from .source_text import can_stream, misread_defaults

COG_CONFIG = "cog.yaml"
_BUILT_IN = f"{PREDICTOR}:Predictor"


@dataclass(frozen=True, slots=True)
class Project:
    """A loaded predictor, with the folder and the `cog.yaml` that it came from."""

    folder: Path | None  # None for the built-in predictor
    reference: str  # such as predict.py:Predictor
    config: dict[str, Any]
    predictor: Any  # not yet set up

    @classmethod
    def load(cls, folder: Path | None) -> "Project":
        config = read_cog_config(folder / COG_CONFIG) if folder else {}
        reference = config.get("run") or config.get("predict")
        if not (folder and reference):
            return cls(None, _BUILT_IN, {}, load_predictor_from_ref(_BUILT_IN))
        return cls(folder, str(reference), config, _instantiate(folder, str(reference)))

    def __str__(self) -> str:
        return f"{self.reference}, from {COG_CONFIG}" if self.folder else "the built-in one"

    @property
    def absolute_reference(self) -> str:
        return str(self.folder / self.reference) if self.folder else self.reference

    @property
    def run(self) -> Callable[..., Any]:
        """The function that makes a prediction: `run`, or Cog's older `predict`."""
        kind = type(self.predictor)
        if inspect.isfunction(self.predictor):
            return self.predictor
        is_older = getattr(kind, "_predict_owner", None) or not hasattr(kind, "run")
        method: Callable[..., Any] = getattr(self.predictor, "predict" if is_older else "run")
        return method

    @property
    def takes_settings(self) -> bool:
        """Whether the model is started from our flags, and not from the predictor's own code."""
        return getattr(self.predictor, "settings", False) is None

    @property
    def concurrency(self) -> int:
        """How many predictions its image would run at once."""
        section = self.config.get("concurrency")
        stated = str(section.get("max") or "") if isinstance(section, dict) else ""
        return int(stated) if stated.isdecimal() else getattr(self.run, "__cog_concurrent_max__", 1)

    def check(self, settings: Settings) -> None:
        """Raise what would stop the predictor's setup."""
        if self.takes_settings:
            copied = getattr(self.predictor, "defaults_from_config", ())
            check_defaults_agree(self.run, settings, copied)

    def warnings(self, settings: Settings) -> Iterator[str]:
        """Yield each way in which its image would differ from what the settings say."""
        input_schemas(self.run)  # which refuses a signature that Cog would
        for name in misread_defaults(self.run):
            yield f"Cog will misread the default of {name}. Write a literal without escapes."
        if not (self.folder and self.takes_settings):
            return
        if self.concurrency != settings.max_concurrency:
            yield (
                f"The image would take {self.concurrency} predictions at once, and max_concurrency "
                f"is {settings.max_concurrency}. Put the same number in `@cog.concurrent(max=...)`."
            )
        if inspect.isasyncgenfunction(self.run) and not can_stream(self.run):
            yield "Cog will refuse to stream events. Put `@cog.streaming` above `run`."
        for entry in self.config.get("environment") or ():
            name = str(entry).partition("=")[0]
            if name.startswith(("COG_WEIGHTS", "COG_LLM_")):
                yield f"{COG_CONFIG} sets {name} for the image. It is not applied here."


def read_cog_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    content = parse_yaml(read_text(path), str(path)) or {}
    if not isinstance(content, dict):
        raise InvalidConfig(f"{path} must hold lines of `name: value`, with a space after ':'.")
    return content


def _instantiate(folder: Path, reference: str) -> Any:
    """Import and make the predictor. A failure names the line in the project's own files."""
    file = folder / reference.partition(":")[0]
    if not file.is_file():
        raise InvalidPredictor(
            f"{COG_CONFIG} names {reference!r}, and there is no {file}. Correct its `run:`."
        )
    sys.path.insert(0, str(folder))  # as in the image, for the project's other modules
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            return load_predictor_from_ref(str(folder / reference))
    except CogLLMError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if Path(f.filename).is_relative_to(folder)]
        own = [frame for frame in own if "site-packages" not in frame.filename]
        place = f" at {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""
        raise InvalidPredictor(
            f"{reference} failed to load{place}: {type(error).__name__}: {error}"
        ) from error
