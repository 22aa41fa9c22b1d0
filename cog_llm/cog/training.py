"""Packing weights for Cog's `train` entry point, as this deployment's engine needs them."""

import os
import tempfile
from pathlib import Path

from ..config import Settings, load_settings
from ..engines.registry import engine_of
from ..engines.triton.command import pytriton_folder
from ..errors import EngineStartFailed, InvalidArgument, InvalidConfig, find_error
from ..system.log import logger, show_logs
from ..system.process import Child, RunFolder
from ..system.process.child import python_command
from ..weights.sources import is_hub_id

# The container's own, which whoever asks for a training must not borrow.
_NOT_LENT = ("COG_", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HOME", "HF_HUB_CACHE")


async def pack_weights(
    model: str, revision: str | None = None, lora: str | None = None, token: str | None = None
) -> Path:
    """Fetch, merge, convert and pack a model, and return its tarball."""
    show_logs()
    deployed = load_settings()
    if deployed.adapter or deployed.tokenizer or deployed.engine_url:
        raise InvalidConfig(
            "This model's config has `lora`, `tokenizer` or engine_url, which would apply to the "
            "new weights too. Train from a version that has only `model`."
        )
    given = {
        "MODEL": _checked("model", model),
        "REVISION": (revision or "").strip(),
        "LORA": lora and _checked("lora", lora),
        "ENGINE": _engine(deployed),
        "PRECISION": deployed.precision,
        "CONTEXT_LENGTH": deployed.context_length,
    }
    env = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_LENT)}
    env |= {f"COG_LLM_{name}": str(value) for name, value in given.items() if value}
    if token:
        env["HF_TOKEN"] = token.strip()
    output = Path(tempfile.mkdtemp(), "weights.tar")
    # With caches of its own, so that no later training gets private weights without the token.
    folder = RunFolder()
    env |= {"COG_LLM_CACHE_DIR": str(folder.path / "cache"), "HF_HOME": str(folder.path / "hub")}
    workdir = folder.path / "empty"
    workdir.mkdir()
    command = python_command("cog_llm", "pack", "--output", str(output))

    def relay(line: str) -> None:
        if not any(earlier.startswith("sha256: ") for earlier in list(child.lines)[:-1]):
            logger.info("%s", line)  # what follows the checksum is advice for a terminal

    child = Child(command, folder, env=env, cwd=workdir, on_line=relay)
    try:
        await child.wait()
    finally:
        await child.stop()
    if child.exit_code != 0:
        raise find_error("\n".join(child.lines)) or EngineStartFailed(
            f"The process packing the weights {child.ending()}. It said:{child.cause()}"
        )
    return output


def _checked(name: str, address: str) -> str:
    """Refuse a path or a bucket, through which a caller could read what the container can."""
    address = address.strip()
    if not (address.lower().startswith(("https://", "http://")) or is_hub_id(address)):
        raise InvalidArgument(f"{name} must be a Hugging Face id or an https URL.", name)
    return address


def _engine(deployed: Settings) -> str:
    engine = engine_of(deployed)
    return "openvino" if engine == "auto" and pytriton_folder() else engine
