"""Write a Cog project for your model, ready to build and push."""

import argparse
import os
import re
import shlex
from pathlib import Path
from typing import Any

from ..config import DEFAULT_MODEL, Settings, load_settings
from ..config.files import read_model_json
from ..config.load import config_in
from ..config.settings import DEFAULT_GGUF, SETTINGS
from ..errors import InvalidArgument
from ..system.log import logger
from ..system.net import public_url
from ..weights.cache import storage_errors
from ..weights.lora.config import CONFIG
from ..weights.sources import is_hub_id

_WEIGHTS = ("model", "tokenizer", "lora")
_NOT_IN_IMAGE = (
    "The image will not have %s. Before you push, put its files in %s, where .dockerignore does "
    "not leave them out, or for weights use the URL of a tarball from `cog-llm pack`."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="DIR", help="the project's folder; files that it has are kept"
    )
    parser.add_argument(
        "--allow-signed-url",
        action="store_true",
        help="write a signed weights URL, which whoever pulls the image can then read",
    )


def read_settings(arguments: argparse.Namespace) -> Settings:
    """Read the flags and the project's config. The image will not have this shell's variables."""
    from ..cog.scaffold.checks import secrets_in_config

    if arguments.config:
        raise InvalidArgument("init reads DIR/config.yaml. Copy your config there instead.")
    config = _own_config(arguments.folder)
    flags = {name: getattr(arguments, name, None) for name in SETTINGS}
    settings = load_settings(flags, config=config or False, environ={})
    for problem in secrets_in_config(settings, allow_signed=arguments.allow_signed_url):
        raise InvalidArgument(problem)
    if config:
        kept = load_settings(config=config, environ={})
        for name in SETTINGS:
            if getattr(kept, name) != getattr(settings, name):
                raise InvalidArgument(f"{config} exists, and is not overwritten. Set {name} there.")
    return settings


async def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from ..cog.scaffold.checks import image_problems
    from ..cog.scaffold.files import project_files
    from ..llm import LLM

    folder: Path = arguments.folder
    if settings.engine_url or settings.engine == "remote" or settings.loras:
        LLM(settings)  # which refuses what cannot go together
    if settings.loras and settings.engine == "auto":
        raise InvalidArgument("An image with `loras` needs vLLM. Add --engine vllm.")
    chosen = _settings_to_write(arguments, settings)
    files = project_files(settings, chosen)
    config = _own_config(folder)
    if config:
        files[config.name] = files.pop("config.yaml")
    with storage_errors(folder):
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            outcome = "wrote" if _create(folder / name, content) else "kept"
            print(f"  {outcome:<7}{folder / name}")
    for problem in image_problems(folder, settings):
        logger.warning("%s", problem)
    print("\nNext:", *_next_steps(folder, settings), sep="\n  ")
    return 0


def _next_steps(folder: Path, settings: Settings) -> list[str]:
    from ..cog.scaffold.files import docker_commands, needs_gpu

    steps = []
    if folder.resolve() != Path.cwd():
        steps.append(f"cd {shlex.quote(str(folder))}")
    if settings.engine == "tensorrt-llm" and not settings.model:
        steps.append("# In config.yaml, set `model` to the URL of your packed engine.")
    if not needs_gpu(settings):
        steps.append('cog-llm predict "Why is the sky blue?"')
    return steps + docker_commands(settings).splitlines()


def _own_config(folder: Path) -> Path | None:
    with storage_errors(folder):
        return config_in(folder)


def _create(path: Path, content: bytes) -> bool:
    """Write the file unless it exists, and say whether it was written."""
    try:
        file = path.open("xb")
    except FileExistsError:
        return False
    try:
        with file:
            file.write(content)
    except OSError:
        path.unlink()  # or the next run would keep half a file
        raise
    return True


def _settings_to_write(arguments: argparse.Namespace, settings: Settings) -> dict[str, Any]:
    """Return the flags that were given, as config.yaml is to state them."""
    chosen: dict[str, Any] = {}
    if not (settings.model or settings.lora) and settings.engine != "tensorrt-llm":
        chosen["model"] = DEFAULT_GGUF if settings.engine == "llama.cpp" else DEFAULT_MODEL
    for name in SETTINGS:
        if getattr(arguments, name, None) is None:
            continue
        value = getattr(settings, name)
        if name == "loras":
            value = {
                key: _weights_in_config(arguments.folder, place) for key, place in value.items()
            }
        elif isinstance(value, Path):
            value = _path_in_config(arguments.folder, value)
        elif name in _WEIGHTS and value and settings.engine != "remote":
            value = _weights_in_config(arguments.folder, value)
        chosen[name] = list(value) if isinstance(value, tuple) else value
    return chosen


def _weights_in_config(folder: Path, place: str) -> str:
    """Return how the project's config names these weights, and warn if its image lacks them."""
    if re.match(r"(https?|file)://", place, re.I) or is_hub_id(place):
        return place
    location, mark, checksum = place.partition("#sha256=")
    path = Path(location)
    if not os.path.exists(path):  # noqa: PTH110 - Path's raises on a name that is too long
        raise InvalidArgument(f"There is nothing at {public_url(location)!r}. Check the path.")
    base = str(read_model_json(path / CONFIG).get("base_model_name_or_path") or "")
    if base.startswith("/") and not (path / "config.json").exists():
        logger.warning(_NOT_IN_IMAGE, f"{base}, the base of {path.name}", folder)
    return f"{_path_in_config(folder, path)}{mark}{checksum}"


def _path_in_config(folder: Path, path: Path) -> str:
    """Return the path, relative to the project if it is inside, and warn if the image lacks it."""
    from ..cog.scaffold.files import is_left_out_of_image

    path = path.resolve()
    root = folder.resolve()
    is_inside = path.is_relative_to(root)
    if not is_inside or is_left_out_of_image(path.relative_to(root)):
        logger.warning(_NOT_IN_IMAGE, path, folder)
    return f"./{path.relative_to(root)}" if is_inside else str(path)
