"""A project's files, from the repository's own."""

import json
import re
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml

from ...config import Settings
from ...engines.registry import LAUNCHABLE, engine_of
from ...request.options import Offered, offered_in
from ...system.package_data import TOP
from ..defaults import stated_defaults
from ..signature import literal, parameters
from . import wheel
from .example_config import EXAMPLE_CONFIG

WHEEL = f"vendor/{wheel.NAME}"
_LLAMA_CPP = "llama.cpp"

_PREDICTOR = '''\
"""The Cog model. Add inputs of your own, and any work before and after the model.

Cog reads this signature from the source text, so it can hold only literals. A default of None
follows config.yaml, and then the model's generation_config.json.
"""

import cog
from cog import AsyncConcatenateIterator, Input, Path

from cog_llm import BasePredictor


class Predictor(BasePredictor):
{copied}\
    @cog.concurrent(max={concurrency})
    @cog.streaming
    async def run(
        self,
{parameters}    ) -> AsyncConcatenateIterator[str]:
        inputs = self.model_inputs(locals())
        async for text in self.stream(**inputs):
            yield text
'''
_COPIED = """\
    # The form shows these defaults of config.yaml. Change them in both files, or the start stops.
    defaults_from_config = {names}

"""
_README = """\
# A language model for Replicate

`config.yaml` names the model, and `predict.py` has its inputs. `vendor/` holds cog-llm itself.

Run it in this folder, without Docker:

```sh
cog-llm doctor                  # checks the config, the weights and the predictor
cog-llm predict "Why is the sky blue?"
cog-llm serve --api cog         # Cog's server, on 127.0.0.1:5000
```

With Docker and Cog 0.23.1 or later, after creating the model on Replicate:

```sh
{docker}
```

Every cold boot there fetches the weights. To ship your own, or to start sooner, run
`cog-llm pack MODEL -o model.tar{pack}`, upload the tarball, and set `model` to its URL.
"""
_ON_CPU = """\
cog run -i prompt="Why is the sky blue?"
cog push r8.im/YOUR-NAME/YOUR-MODEL"""
_WITH_DOCKERFILE = """\
cog build --dockerfile Dockerfile -t my-llm
cog run my-llm --setup-timeout 1800 -i prompt="Why is the sky blue?"
cog push r8.im/YOUR-NAME/YOUR-MODEL --dockerfile Dockerfile"""
_DOCKERFILE_NOTE = """\
# Build and push with `--dockerfile Dockerfile`. Cog then ignores build steps and `environment`.
"""


def needs_dockerfile(settings: Settings) -> bool:
    return engine_of(settings) in LAUNCHABLE.keys() - {"openvino"} and not settings.engine_url


def needs_gpu(settings: Settings) -> bool:
    return needs_dockerfile(settings) and engine_of(settings) != _LLAMA_CPP


def docker_commands(settings: Settings) -> str:
    return _WITH_DOCKERFILE if needs_dockerfile(settings) else _ON_CPU


def project_files(settings: Settings, chosen: Mapping[str, Any]) -> dict[str, bytes]:
    """`chosen` are the settings that config.yaml is to state."""
    engine = engine_of(settings)
    is_built = needs_dockerfile(settings)
    pins = _top("requirements.txt" if engine in ("auto", "openvino") else "requirements-gpu.txt")
    pack = f" --engine {engine}" if is_built else ""
    cog = _body(_top("cog.gpu.yaml" if is_built else "cog.yaml"))
    if not needs_gpu(settings):
        cog = re.sub(r"gpu: true\n *cuda: .*", "gpu: false", cog)
    texts = {
        "cog.yaml": _DOCKERFILE_NOTE * is_built + cog,
        "config.yaml": _config(chosen),
        "predict.py": _predictor(settings),
        "requirements.txt": f"./{WHEEL}\n{_body(pins)}",
        ".dockerignore": _top(".dockerignore"),
        ".gitignore": ".cog/\n.cache/\n.env\n.env.*\n.venv/\n__pycache__/\n*.tar\n*.tar.*\n",
        "README.md": _README.format(docker=docker_commands(settings), pack=pack),
    }
    if is_built:
        texts["Dockerfile"] = _dockerfile(engine)
    return {name: text.encode() for name, text in texts.items()} | {WHEEL: wheel.wheel_bytes()}


def _predictor(settings: Settings) -> str:
    stated = stated_defaults(settings)
    shown = {name: value for name, value in stated.items() if value != "" and literal(value)}
    copied = _COPIED.format(names=json.dumps(list(shown))) if shown else ""
    signature = parameters(_input_names(), shown)
    return _PREDICTOR.format(
        copied=copied, concurrency=settings.max_concurrency, parameters=signature
    )


def is_left_out_of_image(path: Path) -> bool:
    patterns = _body(_top(".dockerignore")).splitlines()
    return any(fnmatch(top, pattern) for top in path.parts[:1] for pattern in patterns)


def _top(name: str) -> str:
    return (TOP / name).read_text(encoding="utf-8")


def _body(text: str) -> str:
    """Without its opening comment, which speaks of the repository."""
    return re.sub(r"\A(#.*\n)+", "", text)


def _input_names() -> list[str]:
    """The ones that most callers need go first."""
    first = ["prompt", "system_prompt", "max_tokens", "temperature", "top_p", "top_k", "seed"]
    return list(dict.fromkeys([*first, *offered_in(Offered.COG)]))


def _config(chosen: Mapping[str, Any]) -> str:
    """Each setting takes the place of its example, if it has one."""
    text = EXAMPLE_CONFIG
    for name, value in chosen.items():
        lines = yaml.safe_dump({name: value}, allow_unicode=True, sort_keys=False, width=10**6)
        example = re.search(rf"^(# )?{name}:.*\n(#   .*\n)*", text, re.MULTILINE)
        if example:
            text = text[: example.start()] + lines + text[example.end() :]
        else:
            text += lines
    return text


def _dockerfile(engine: str) -> str:
    text = re.sub(r"^ARG ENGINE=.*", f"ARG ENGINE={engine}", _top("Dockerfile.gpu"), flags=re.M)
    text = text.replace("requirements-gpu.txt", "requirements.txt")
    return text.replace(
        "COPY requirements.txt .\n", "COPY requirements.txt .\nCOPY vendor vendor\n"
    )
