"""Where a project's files disagree, so that its image would not be what runs here."""

import re
from collections.abc import Iterator
from pathlib import Path

from ..api.cog.project import COG_CONFIG, read_cog_config
from ..config import Settings
from ..config.files import read_text
from .files import needs_gpu


def image_problems(folder: Path, settings: Settings) -> Iterator[str]:
    """Only for a project that `init` wrote."""
    wheels = [f"vendor/{path.name}" for path in sorted(folder.glob("vendor/cog_llm-*.whl"))]
    config = read_cog_config(folder / COG_CONFIG)
    if not (wheels and isinstance(build := config.get("build"), dict)):
        return
    pins = folder / str(build.get("python_requirements") or "requirements.txt")
    if not (pins.is_file() and any(wheel in read_text(pins) for wheel in wheels)):
        yield (
            f"The image would lack cog-llm, since {pins.name} does not list ./{wheels[-1]}. Move "
            "it away, run `cog-llm init .` again, and add your packages to the new one."
        )
    is_for_gpu = str(build.get("gpu")).lower() == "true"
    if settings.engine != "auto" and is_for_gpu != needs_gpu(settings):
        yield (
            f"{COG_CONFIG} is not for the {settings.engine} engine. Delete it and {pins.name}, and "
            "run `cog-llm init .` again."
        )
    if is_for_gpu and (folder / "Dockerfile").is_file():
        text = read_text(folder / "Dockerfile")
        wanted = {"COG_PREDICT_TYPE_STUB": config.get("run") or config.get("predict")}
        wanted |= {"ENGINE": settings.engine} if needs_gpu(settings) else {}
        for name, value in wanted.items():
            if (stated := re.search(rf"\b{name}=(\S+)", text)) and stated[1] != value:
                yield f"Dockerfile has {stated[0]}, and the project has {value}. Make them agree."
