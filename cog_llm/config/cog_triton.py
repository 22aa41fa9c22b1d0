"""cog-triton's variables and config file, translated to our settings."""

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import InvalidConfig, brief, suggest

VARIABLES = {
    "SYSTEM_PROMPT": "system_prompt",
    "PROMPT_TEMPLATE": "prompt_template",
    "STOP_SEQUENCES": "stop_sequences",
    "END_ID": "end_ids",
    "PAD_ID": "pad_id",
    "MAX_SEQUENCE_LENGTH": "context_length",
    "WORLD_SIZE": "world_size",
    "TRITONSERVER_BACKEND_DIR": "triton_backend_dir",
}
MODELS = ("preprocessing", "tensorrt_llm", "postprocessing", "ensemble", "tensorrt_llm_bls")
SECTIONS = ("build", "instantiate", *MODELS)
# Where cog-triton kept its engine, inside the project.
ENGINE_FOLDER = "triton_model_repo/tensorrt_llm/1"

_INSTANTIATE = {
    "weights": "model",
    "system_prompt": "system_prompt",
    "prompt_template": "prompt_template",
}
_USED_ARGS = ("engine_dir", "tokenizer_dir", "add_special_tokens")
# Tokenising and decoding no longer happen in Triton, and the engine always streams new ids only.
_FIXED_ARGS = ("decoupled_mode", "exclude_input_in_output", "enable_trt_overlap", "triton_backend")


def translate(
    config: Mapping[str, Any], environ: Mapping[str, str]
) -> tuple[dict[str, Any], list[str]]:
    """Return the settings in cog-triton's sections, and the keys that are no longer used."""
    instantiate = _section(config, "instantiate")
    settings = {new: instantiate[old] for old, new in _INSTANTIATE.items() if old in instantiate}
    _refuse_misspelt(instantiate, (*_INSTANTIATE, "server"), "instantiate")
    unused = ["build"] if "build" in config else []
    unused += [f"instantiate.{key}" for key in instantiate if key not in (*_INSTANTIATE, "server")]
    for model, entry in server_models(config).items():
        _refuse_misspelt(entry, ("args",), model)
        _refuse_misspelt(_section(entry, "args"), _USED_ARGS, f"{model}.args")
        unused += [f"{model}.{key}" for key in entry if key != "args"]
        for key, value in _section(entry, "args").items():
            if key in ("engine_dir", "tokenizer_dir"):
                if not _names_old_weights(value, environ):
                    settings.setdefault("model" if key == "engine_dir" else "tokenizer", value)
            elif model == "tensorrt_llm" and is_engine_arg(key):
                settings.setdefault("engine_args", {})[key] = value
            elif (model, key) == ("preprocessing", "add_special_tokens"):
                settings["add_bos"] = value
            else:
                unused.append(f"{model}.{key}")
    return settings, unused


def _refuse_misspelt(section: Mapping[str, Any], used: Sequence[str], where: str) -> None:
    """Refuse a key that is nearly a used one, since it would be ignored like any other."""
    for key in section.keys() - used:
        close = difflib.get_close_matches(str(key).lower(), used, n=1, cutoff=0.85)
        if close:
            raise InvalidConfig(f"{where} has no key {brief(key)}. Did you mean '{close[0]}'?")


def server_models(config: object) -> dict[str, dict[str, Any]]:
    """Return the entry of each Triton model, from either form of the file."""
    if not isinstance(config, Mapping):
        raise InvalidConfig("The config must hold lines of `name: value`.")
    server = {name: config[name] for name in MODELS if name in config}
    server |= _section(_section(config, "instantiate"), "server")
    for model in server:
        if model not in MODELS:
            raise InvalidConfig(f"server has no model {brief(model)}. {suggest(model, MODELS)}")
        _section(_section(server, model), "args")
    return {model: _section(server, model) for model in server}


def is_engine_arg(key: str) -> bool:
    """Say whether one of tensorrt_llm's args becomes one of our `engine_args`."""
    # NVIDIA's sample configs size a cache for adapters, which cog-triton never sent.
    return key not in (*_FIXED_ARGS, "engine_dir", "tokenizer_dir") and not key.startswith("lora_")


def baked_engine(environ: Mapping[str, str], workdir: Path) -> str | None:
    """Return the folder that cog-triton would load when given no weights."""
    folder = environ.get("ENGINE_DIR")
    if folder:
        return str(workdir / folder)
    default = workdir / ENGINE_FOLDER
    return str(default) if (default / "config.json").is_file() else None


def _names_old_weights(value: object, environ: Mapping[str, str]) -> bool:
    """Say whether a path is in a folder where cog-triton put the weights that it downloaded."""
    folders = ["/weights/triton", f"/src/{ENGINE_FOLDER}", ENGINE_FOLDER, environ.get("ENGINE_DIR")]
    return any(PurePosixPath(str(value)).is_relative_to(folder) for folder in folders if folder)


def _section(parent: Mapping[str, Any], key: str) -> dict[str, Any]:
    section = parent.get(key) or {}
    if not isinstance(section, dict):
        raise InvalidConfig(f"'{key}' must hold indented names and values, not {brief(section)}.")
    return section
