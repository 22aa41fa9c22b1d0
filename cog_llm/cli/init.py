"""Write a Cog project for your model, ready to build and push."""

import argparse
import shlex
from pathlib import Path
from typing import Any

from ..config import DEFAULT_MODEL, Settings, load_settings
from ..config.settings import SETTINGS
from ..errors import InvalidArgument
from ..system.log import logger
from ..weights.cache import storage_errors

_PLACES = ("model", "tokenizer", "lora", "chat_template", "response_template")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="files that it has are kept")


def read_settings(arguments: argparse.Namespace) -> Settings:
    """The image will have neither this folder's config nor this shell's variables."""
    if arguments.config:
        raise InvalidArgument("init reads DIR/config.yaml. Copy your config there instead.")
    if arguments.api_key:
        raise InvalidArgument("An image's config is no place for api_key. Leave it out.")
    config, flags = _own_config(arguments.folder), {n: getattr(arguments, n) for n in SETTINGS}
    settings = load_settings(flags, config=config or False, environ={})
    if config:
        kept = load_settings(config=config, environ={})
        for name in [name for name in SETTINGS if getattr(kept, name) != getattr(settings, name)]:
            raise InvalidArgument(f"{config} exists, and is not overwritten. Set {name} there.")
    return settings


async def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from ..llm import LLM
    from ..scaffold.files import docker_commands, needs_gpu, project_files

    folder: Path = arguments.folder
    if settings.engine_url or settings.engine == "remote" or settings.loras:
        LLM(settings)  # which refuses what cannot go together
    if settings.loras and settings.engine == "auto":
        raise InvalidArgument("An image with `loras` needs vLLM. Add --engine vllm.")
    chosen = _chosen(arguments, settings)
    files = project_files(settings, chosen)
    if config := _own_config(folder):
        files[config.name] = files.pop("config.yaml")
    with storage_errors(folder):
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            print(f"  {'wrote' if _create(folder / name, content) else 'kept ':<7}{folder / name}")
    steps = [f"cd {shlex.quote(str(folder))}"] * (folder.resolve() != Path.cwd())
    if settings.engine == "tensorrt-llm" and not settings.model:
        steps.append("# In config.yaml, set `model` to the URL of your packed engine.")
    steps += ['cog-llm predict "Why is the sky blue?"'] * (not needs_gpu(settings))
    print("\nNext:", *steps, *docker_commands(settings).splitlines(), sep="\n  ")
    return 0


def _own_config(folder: Path) -> Path | None:
    with storage_errors(folder):
        return next((p for n in ("config.yaml", "config.yml") if (p := folder / n).exists()), None)


def _create(path: Path, content: bytes) -> bool:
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


def _chosen(arguments: argparse.Namespace, settings: Settings) -> dict[str, Any]:
    """The flags, as config.yaml states them."""
    chosen: dict[str, Any] = {}
    if not (settings.model or settings.lora) and settings.engine != "tensorrt-llm":
        chosen["model"] = DEFAULT_MODEL
    for name in [name for name in SETTINGS if getattr(arguments, name) is not None]:
        value = getattr(settings, name)
        if name == "loras":
            value = {key: _within(arguments.folder, place) for key, place in value.items()}
        elif name in _PLACES and isinstance(value, str | Path):
            value = _within(arguments.folder, str(value))
        chosen[name] = str(value) if isinstance(value, Path) else value
    return {name: list(v) if isinstance(v, tuple) else v for name, v in chosen.items()}


def _within(folder: Path, place: str) -> str:
    """A path as the project's config reaches it, with a warning if its image will not."""
    if not place.startswith("/"):
        return place
    location, mark, checksum = place.partition("#sha256=")
    path, root = Path(location).resolve(), folder.resolve()
    if not path.exists():
        raise InvalidArgument(f"There is nothing at {location!r}. Check the path.")
    is_inside = path.is_relative_to(root)
    if not is_inside or {".tar", ".tgz"} & set(path.suffixes):
        logger.warning(
            "The image will not have %s. Before you push, put its files in %s, or for weights use "
            "the URL of a tarball from `cog-llm pack`.",
            path,
            folder,
        )
    return f"./{path.relative_to(root)}{mark}{checksum}" if is_inside else f"{path}{mark}{checksum}"
