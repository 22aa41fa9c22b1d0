"""Where a project's files disagree, so that its image would not be what runs here."""

import re
from collections.abc import Iterator
from pathlib import Path

from ...config import Settings, load_settings
from ...config.files import read_text
from ...config.load import config_in
from ...engines.registry import engine_of
from ..project import COG_CONFIG, read_cog_config
from .files import needs_dockerfile, needs_gpu
from .secrets import secrets_in_config


def image_problems(folder: Path, settings: Settings) -> Iterator[str]:
    """Only for a project that `init` wrote."""
    wheels = [f"vendor/{path.name}" for path in sorted(folder.glob("vendor/cog_llm-*.whl"))]
    config = read_cog_config(folder / COG_CONFIG)
    if not (wheels and isinstance(build := config.get("build"), dict)):
        return
    own = config_in(folder)
    if own:  # the image has no variable or flag from here
        yield from secrets_in_config(load_settings(config=own, environ={}), allow_signed=True)
    pins = folder / str(build.get("python_requirements") or "requirements.txt")
    if not (pins.is_file() and any(wheel in read_text(pins) for wheel in wheels)):
        yield (
            f"The image would lack cog-llm, since {pins.name} does not list ./{wheels[-1]}. Move "
            "it away, run `cog-llm init .` again, and add your packages to the new one."
        )
    is_for_gpu = str(build.get("gpu")).lower() == "true"
    engine = engine_of(settings)
    has_dockerfile = (folder / "Dockerfile").is_file()
    may_use_gpu = engine == "llama.cpp" and has_dockerfile
    lacks_engine = needs_dockerfile(settings) and not (has_dockerfile or is_for_gpu)
    if lacks_engine or (engine != "auto" and is_for_gpu != needs_gpu(settings) and not may_use_gpu):
        yield (
            f"{COG_CONFIG} is not for the {engine} engine. Delete it and {pins.name}, and run "
            "`cog-llm init .` again."
        )
    if has_dockerfile and (is_for_gpu or needs_dockerfile(settings)):
        text = read_text(folder / "Dockerfile")
        wanted = {"COG_PREDICT_TYPE_STUB": config.get("run") or config.get("predict")}
        wanted |= {"ENGINE": engine} if needs_dockerfile(settings) else {}
        for name, value in wanted.items():
            stated = re.search(rf"\b{name}=(\S+)", text)
            if stated and stated[1] != value:
                yield f"Dockerfile has {stated[0]}, and the project has {value}. Make them agree."
