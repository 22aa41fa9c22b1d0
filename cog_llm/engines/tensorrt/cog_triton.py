"""Writing config.pbtxt files as cog-triton's generator did, for those who run Triton themselves."""

from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import Any

from ...config import cog_triton
from ...config.files import read_text
from ...errors import InvalidConfig
from ...system.log import logger
from ...system.package_data import TRITON_MODELS
from ...weights.cache import storage_errors
from .model_config import model_config, read_args

_DEFAULT_BATCH_SIZE = 64


def generate_configs(config: Mapping[str, Any]) -> None:
    """Write each model's config, from either form of cog-triton's or its `server` section."""
    for model, entry in cog_triton.server_models(config).items():
        args = entry.get("args") or {}
        template = Path(entry.get("template") or f"triton_templates/{model}/config.pbtxt")
        if "template" in entry or template.exists():
            # NVIDIA's templates count on unfilled placeholders staying as they are.
            text = Template(read_text(template)).safe_substitute(args)
        elif model == "tensorrt_llm":
            folder = Path(args.get("engine_dir") or f"/src/{cog_triton.ENGINE_FOLDER}")
            given = {key: value for key, value in args.items() if cog_triton.is_engine_arg(key)}
            text = model_config(folder, read_args(given), _DEFAULT_BATCH_SIZE)
        else:
            logger.info("%s is skipped: tokenising and decoding happen outside Triton.", model)
            continue
        output = _output(model, entry.get("output"))
        with storage_errors(output):
            output.parent.mkdir(parents=True, exist_ok=True)
            output.write_text(text)
        logger.info("Wrote %s", output)


def _output(model: str, named: str | None) -> Path:
    output = Path(named or f"triton_model_repo/{model}/config.pbtxt")
    if not output.resolve().is_relative_to(TRITON_MODELS):
        return output
    # cog-triton wrote where our templates now are.
    if named:
        raise InvalidConfig(f"{output} would replace a template. Choose another `output`.")
    return Path("generated_model_repo", model, "config.pbtxt")
