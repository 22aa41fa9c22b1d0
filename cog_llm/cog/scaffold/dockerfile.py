"""A project's Dockerfile, from the repository's: one base, and the steadiest layers first."""

import re

from ...system.package_data import TOP

BAKED = "weights"
COMPILE_CACHE = "compile-cache"

_HEADER = """\
# The image for ENGINE={engine}
# `cog push` passes no build arguments, so edit them here.
"""
_CPU_BASE = """\
FROM ubuntu:24.04 AS base
# Triton loads Python as a shared library.
# hadolint ignore=DL3008
RUN apt-get update -qq \\
    && apt-get install -qqy --no-install-recommends ca-certificates libpython3.12t64 \\
    && rm -rf /var/lib/apt/lists/*
"""
_PROJECT_STAGE = f"""\
# This stage only sorts the project's files, so that each kind gets a layer of its own.
FROM base AS project
COPY . /src
RUN grep -v '^\\./vendor/' /src/requirements.txt > /pins.txt \\
    && mkdir -p /src/{COMPILE_CACHE} && mv /src/{COMPILE_CACHE} /{{drop_weights}}

FROM base
"""
_WEIGHTS_LAYER = f"COPY {BAKED} /src/{BAKED}\n"
_LAST_LAYERS = f"""\
COPY --from=project /{COMPILE_CACHE} /src/{COMPILE_CACHE}
COPY --from=project /src /src
# All that is left to install is in vendor/.
RUN pip --isolated install --no-cache-dir -r requirements.txt
"""


def dockerfile(engine: str, *, is_baked: bool) -> str:
    """Return the Dockerfile for an engine. With `is_baked`, the folder `weights` is a layer."""
    text = (TOP / "Dockerfile.gpu").read_text(encoding="utf-8")
    stages, _, steps = text.partition("# hadolint ignore=DL3006\nFROM for-${ENGINE}\n")
    base = _CPU_BASE if engine == "openvino" else _base(stages, engine)
    drop_weights = f" \\\n    && rm -rf /src/{BAKED}" if is_baked else ""
    project = _PROJECT_STAGE.format(drop_weights=drop_weights)
    steps = steps.replace("COPY requirements-gpu.txt .", "COPY --from=project /pins.txt /pins.txt")
    steps = steps.replace("requirements-gpu.txt", "/pins.txt")
    last = (_WEIGHTS_LAYER if is_baked else "") + _LAST_LAYERS
    steps = steps.replace("COPY . /src\nRUN python -m compileall -q cog_llm\n", last)
    return f"{_HEADER.format(engine=engine)}{base}\n{project}{steps}"


def _base(stages: str, engine: str) -> str:
    """Return one engine's stage, after the argument that has its tag."""
    stage = re.search(rf"^FROM (\S+) AS for-{re.escape(engine)}\n((?:(?!FROM).+\n)*)", stages, re.M)
    assert stage
    image, steps = stage.groups()
    tag = image.partition("${")[2].partition("}")[0]
    argument = re.search(rf"^(#.*\n)*ARG {tag}=.*\n", stages, re.M)
    assert argument
    return f"{argument[0]}FROM {image} AS base\n{steps}"
