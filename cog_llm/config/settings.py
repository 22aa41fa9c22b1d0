"""The settings: each with its default, its reader and its line of help."""

import os
import pickle
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from . import values as v

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_GGUF = f"{DEFAULT_MODEL}-GGUF:Q8_0"
DEFAULT_CONCURRENCY = 64
ENGINES = (
    "auto",
    "openvino",
    "tensorrt-llm",
    "vllm",
    "trtllm-serve",
    "lmdeploy",
    "llama.cpp",
    "remote",
)

_SECONDS = v.number(float, 0.1, 1e7)


def _setting(default: Any, read: v.Reader, meaning: str) -> Any:
    metadata = {"read": read, "meaning": meaning}
    if default is dict:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, slots=True, repr=False)  # no repr: a URL may be signed
class Settings:
    """Build one with `load_settings`."""

    model: str | None = _setting(
        None, v.name, "Hub id, folder, or path or URL of a tarball or a GGUF file"
    )
    revision: str | None = _setting(None, v.name, "branch, tag or commit of a Hub model")
    tokenizer: str | None = _setting(None, v.name, "take the tokenizer from this folder or Hub id")
    engine: str = _setting("auto", v.choice(*ENGINES), ", ".join(ENGINES))
    engine_url: str | None = _setting(
        None, v.urls, "use this running server, or these, and start none"
    )
    engine_executable: Path | None = _setting(
        None, v.path, "the engine's server program, or its environment"
    )
    engine_args: dict[str, Any] = _setting(dict, v.mapping, "options passed to the engine")
    world_size: int | None = _setting(None, v.number(int, 1, 1024), "GPUs per model")
    precision: str | None = _setting(None, v.choice("f16", "int8"), "f16 or int8, on the CPU")
    launcher: str = _setting("auto", v.choice("auto", "mpirun", "direct"), "auto, mpirun, direct")
    context_length: int | None = _setting(
        None, v.number(int, 2, 2**31 - 1), "lower the model's limit on prompt plus reply"
    )
    cache_dir: Path | None = _setting(None, v.path, "where downloads and conversions are kept")

    system_prompt: str | None = _setting(None, v.text, "the default system prompt")
    prompt_template: str | None = _setting(None, v.template, "the default prompt template")
    chat_template: Path | None = _setting(None, v.path, "a Jinja file to replace the model's")
    response_template: str | dict[str, Any] | None = _setting(
        None,
        v.response_template,
        "the format of thoughts and calls: a name, a template or its file",
    )
    reasoning_format: str = _setting(
        "separate", v.choice("separate", "inline"), "inline keeps a chat's thought in `content`"
    )
    stop_sequences: tuple[str, ...] = _setting((), v.stops, "the default stops")
    defaults: dict[str, Any] = _setting(dict, v.input_defaults, "defaults for sampling inputs")
    add_bos: bool | None = _setting(None, v.flag, "give raw prompts the tokenizer's BOS token")
    end_ids: tuple[int, ...] = _setting((), v.token_ids, "end tokens besides the model's own")
    pad_id: int | None = _setting(None, v.number(int, -1, 2**31 - 1), "the padding token")

    max_concurrency: int = _setting(
        DEFAULT_CONCURRENCY, v.number(int, 1, 4096), "requests in the engine at once"
    )
    max_queue: int = _setting(1024, v.number(int, 0, 10**9), "requests that may wait beyond those")
    stream_interval: float = _setting(
        0.04, v.number(float, 0, 10), "least seconds between a stream's chunks; 0 sends each token"
    )
    start_timeout: float = _setting(900.0, _SECONDS, "seconds that the engine may take to load")
    stall_timeout: float = _setting(60.0, _SECONDS, "seconds of silence before a canary request")
    drain_timeout: float = _setting(
        25.0, v.number(float, 0, 1e7), "seconds that streams may run on after SIGTERM"
    )
    max_restarts: int = _setting(5, v.number(int, 0, 10**9), "restarts in a row before giving up")

    api_key: str | None = _setting(None, v.name, "the OpenAI server's bearer key")
    image_hosts: tuple[str, ...] = _setting((), v.names, "hosts that image URLs are fetched from")
    served_model_name: str | None = _setting(
        None, v.name, "the only name the OpenAI server accepts"
    )

    log_level: str = _setting(
        "info", v.choice("debug", "info", "warning", "error"), "debug adds the engine's own log"
    )
    log_prompts: bool = _setting(False, v.flag, "log every rendered prompt")
    log_performance_metrics: bool = _setting(False, v.flag, "log the speed of every request")
    tritonserver: Path | None = _setting(None, v.path, "the tritonserver program")
    triton_backend_dir: Path | None = _setting(None, v.path, "Triton's folder of backends")

    # Whether the config file has cog-triton's form.
    cog_triton_style: bool = False

    lora: str | None = _setting(
        None, v.name, "a LoRA adapter to merge, or none to ignore the model's own"
    )
    loras: dict[str, str] = _setting(
        dict, v.adapters, "names and LoRA adapters, of which a request chooses one (vLLM)"
    )
    replicas: int = _setting(1, v.number(int, 1, 256), "engines, each on its own GPUs or cores")
    cors_origins: tuple[str, ...] = _setting(
        (), v.origins, "origins whose pages may call the server, such as http://localhost:5173"
    )
    prompt_lookup: bool = _setting(
        False, v.flag, "guess tokens from the text so far: faster edits, slower other replies"
    )

    @property
    def adapter(self) -> str | None:
        """The adapter to merge. `lora: none` only says to ignore one among the model's files."""
        return None if (self.lora or "").lower() == "none" else self.lora

    @property
    def engine_urls(self) -> list[str]:
        return (self.engine_url or "").split()

    @property
    def cache_root(self) -> Path:
        user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        return self.cache_dir or Path(user_cache) / "cog-llm"

    @property
    def keep_full(self) -> int:
        """How many requests to have under way: with some waiting, a free slot is taken at once."""
        return self.max_concurrency + min(self.max_concurrency, self.max_queue)

    def hand_over(self, folder: Path) -> Path:
        """Save for a child process, in its private folder: its arguments are public."""
        (folder / "settings").write_bytes(pickle.dumps(self))
        return folder / "settings"

    @staticmethod
    def take_over(path: str) -> "Settings":
        settings: Settings = pickle.loads(Path(path).read_bytes())
        return settings


SETTINGS = {item.name: item.metadata for item in fields(Settings) if item.metadata}
