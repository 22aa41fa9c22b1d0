"""Make the weights tarball for COG_WEIGHTS."""

import argparse
import shlex
import signal
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from ..config import Settings
from ..system.log import logger, size_text

_NOT_PACKED = ("loras", "chat_template", "response_template", "end_ids", "prompt_template")
_DEPLOY = """\
Upload it, and make a project for it:
  cog-llm init my-model --engine {engine} --model {quoted}
Or in a project that you have, set in config.yaml{remove}:
  model: {url}"""
_FROM_THE_REPOSITORY = """\
From cog-llm's own repository, with ENGINE={engine} in Dockerfile.gpu, then push:
  cog push r8.im/YOUR-NAME/YOUR-MODEL -f cog.gpu.yaml --dockerfile Dockerfile.gpu"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="MODEL",
        help="Hub id, checkpoint, LoRA adapter, GGUF file, export or engine",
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
    engine = settings.engine if settings.engine in (*SERVERS, "llama.cpp") else "auto"
    if left_out := [name for name in _NOT_PACKED if getattr(settings, name)]:
        logger.warning("Not packed, so keep them in config.yaml: %s.", ", ".join(left_out))
    if settings.loras:
        engine = "vllm" if engine == "auto" else engine
    model = await LLM(replace(settings, engine=engine, engine_url=None, loras={})).weights()
    # Packing does not return to the event loop, so let a signal interrupt it where it is.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    packed = pack(model, output)
    fragment = f"#sha256={packed.checksum}"
    print(f"Packed {output} ({size_text(packed.size)}) for the {packed.engine} engine.")
    print(f"sha256: {packed.checksum}\n\nTry it:")
    print(f"  COG_WEIGHTS={shlex.quote(f'{output}{fragment}')} cog-llm predict 'Hello'")
    url = f"https://YOUR-HOST/{quote(output.name)}{fragment}"
    included = " and ".join(
        f"`{n}`" for n in ("revision", "tokenizer", "lora") if getattr(settings, n)
    )
    remove = f", and remove {included}, which the tarball includes" if included else ""
    print(_DEPLOY.format(url=url, quoted=shlex.quote(url), engine=packed.engine, remove=remove))
    if packed.engine not in ("openvino", "llama.cpp"):
        print(_FROM_THE_REPOSITORY.format(engine=packed.engine))
    return 0
