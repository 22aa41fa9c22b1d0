"""Making a project's files, from templates and from the repository's own."""

import json
import re
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml

from ...config import Settings
from ...engines.registry import LAUNCHABLE, engine_of
from ...request.options import FrontEnd, offered_in
from ...system.package_data import TOP
from ..defaults import stated_defaults
from ..signature import literal, parameters
from . import templates, wheel

WHEEL = f"vendor/{wheel.NAME}"
_LLAMA_CPP = "llama.cpp"


def needs_dockerfile(settings: Settings) -> bool:
    """Say whether the image must hold an engine that pip does not install."""
    return engine_of(settings) in LAUNCHABLE.keys() - {"openvino"} and not settings.engine_url


def needs_gpu(settings: Settings) -> bool:
    return needs_dockerfile(settings) and engine_of(settings) != _LLAMA_CPP


def docker_commands(settings: Settings) -> str:
    return templates.DOCKERFILE_COMMANDS if needs_dockerfile(settings) else templates.COG_COMMANDS


def project_files(settings: Settings, chosen: Mapping[str, Any]) -> dict[str, bytes]:
    """Return each file by its name. `chosen` are the settings that config.yaml is to state."""
    engine = engine_of(settings)
    has_dockerfile = needs_dockerfile(settings)
    pins = _repository_file(
        "requirements.txt" if engine in ("auto", "openvino") else "requirements-gpu.txt"
    )
    pack = f" --engine {engine}" if has_dockerfile else ""
    cog = _without_header(_repository_file("cog.gpu.yaml" if has_dockerfile else "cog.yaml"))
    if has_dockerfile:
        cog = templates.DOCKERFILE_NOTE + cog
    if not needs_gpu(settings):
        cog = re.sub(r"gpu: true\n *cuda: .*", "gpu: false", cog)
    texts = {
        "cog.yaml": cog,
        "config.yaml": _config(chosen),
        "predict.py": _predictor(settings),
        "requirements.txt": f"./{WHEEL}\n{_without_header(pins)}",
        ".dockerignore": _repository_file(".dockerignore"),
        ".gitignore": templates.GITIGNORE,
        "README.md": templates.README.format(docker=docker_commands(settings), pack=pack),
    }
    if has_dockerfile:
        texts["Dockerfile"] = _dockerfile(engine)
    return {name: text.encode() for name, text in texts.items()} | {WHEEL: wheel.wheel_bytes()}


def _predictor(settings: Settings) -> str:
    stated = stated_defaults(settings)
    shown = {name: value for name, value in stated.items() if value != "" and literal(value)}
    copied = templates.COPIED_DEFAULTS.format(names=json.dumps(list(shown))) if shown else ""
    signature = parameters(_input_names(), shown)
    return templates.PREDICTOR.format(
        copied=copied, concurrency=settings.max_concurrency, parameters=signature
    )


def is_left_out_of_image(path: Path) -> bool:
    patterns = _without_header(_repository_file(".dockerignore")).splitlines()
    return any(fnmatch(top, pattern) for top in path.parts[:1] for pattern in patterns)


def _repository_file(name: str) -> str:
    return (TOP / name).read_text(encoding="utf-8")


def _without_header(text: str) -> str:
    """Drop a file's opening comment, which speaks of the repository."""
    return re.sub(r"\A(#.*\n)+", "", text)


def _input_names() -> list[str]:
    """Return the predictor's inputs, with those that most callers need first."""
    first = ["prompt", "system_prompt", "max_tokens", "temperature", "top_p", "top_k", "seed"]
    return list(dict.fromkeys([*first, *offered_in(FrontEnd.COG)]))


def _config(chosen: Mapping[str, Any]) -> str:
    """Return config.yaml, with each chosen setting in the place of its example, if it has one."""
    text = templates.EXAMPLE_CONFIG
    for name, value in chosen.items():
        lines = yaml.safe_dump({name: value}, allow_unicode=True, sort_keys=False, width=10**6)
        example = re.search(rf"^(# )?{name}:.*\n(#   .*\n)*", text, re.MULTILINE)
        if example:
            text = text[: example.start()] + lines + text[example.end() :]
        else:
            text += lines
    return text


def _dockerfile(engine: str) -> str:
    text = re.sub(
        r"^ARG ENGINE=.*", f"ARG ENGINE={engine}", _repository_file("Dockerfile.gpu"), flags=re.M
    )
    text = text.replace("requirements-gpu.txt", "requirements.txt")
    return text.replace(
        "COPY requirements.txt .\n", "COPY requirements.txt .\nCOPY vendor vendor\n"
    )
