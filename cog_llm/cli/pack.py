"""Make the weights tarball for COG_WEIGHTS."""

import argparse
import shlex
import signal
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from ..config import Settings
from ..system.log import size_text

_DEPLOY_ON_CPU = """\
Upload it, then add to `environment` in cog.yaml:
  - COG_WEIGHTS={url}
and push:
  cog push r8.im/YOUR-NAME/YOUR-MODEL"""
_DEPLOY_ON_GPU = """\
Upload it, then set in config.yaml:
  model: {url}
and, with ENGINE={engine} in Dockerfile.gpu, push:
  cog push r8.im/YOUR-NAME/YOUR-MODEL -f cog.gpu.yaml --dockerfile Dockerfile.gpu"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="MODEL", help="Hub id, checkpoint, OpenVINO export or engine folder"
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help="FILE.tar, .tar.gz, .tar.xz or .tar.zst"
    )
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")


async def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from ..engines.registry import SERVERS
    from ..llm import LLM
    from ..weights.pack import check_output, pack

    output: Path = arguments.output
    check_output(output, overwrite=arguments.force)
    engine = settings.engine if settings.engine in SERVERS else "auto"
    model = await LLM(replace(settings, engine=engine, engine_url=None)).weights()
    # Packing does not return to the event loop, so let a signal interrupt it where it is.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    packed = pack(model, output)
    fragment = f"#sha256={packed.checksum}"
    print(f"Packed {output} ({size_text(packed.size)}) for the {packed.engine} engine.")
    print(f"sha256: {packed.checksum}\n\nTry it:")
    print(f"  COG_WEIGHTS={shlex.quote(f'{output}{fragment}')} cog-llm predict 'Hello'")
    advice = _DEPLOY_ON_CPU if packed.engine == "openvino" else _DEPLOY_ON_GPU
    url = f"https://YOUR-HOST/{quote(output.name)}{fragment}"
    print(advice.format(url=url, engine=packed.engine))
    return 0
