"""What a TensorRT-LLM engine's config.json says about how it was built."""

import math
from dataclasses import dataclass
from typing import Any

from ..errors import CorruptWeights, WorldSizeMismatch
from ..limits import Limits
from .model import Model


@dataclass(frozen=True, slots=True)
class EngineBuild:
    """The limits and features that trtllm-build fixed in an engine."""

    version: str | None  # the oldest layout has none
    world_size: int
    max_batch_size: int
    max_seq_len: int
    max_input_len: int
    # Set where prompts are packed into one batch of tokens, which then bounds a prompt.
    max_packed_tokens: int | None
    vocab_size: int | None
    can_chunk_context: bool

    @classmethod
    def read(cls, model: Model) -> "EngineBuild":
        try:
            return cls._parse(model.config())
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise CorruptWeights(
                f"config.json of {model.name} is not an engine's ({type(error).__name__}: "
                f"{error}). Use the one that trtllm-build wrote."
            ) from None

    @classmethod
    def _parse(cls, config: dict[str, Any]) -> "EngineBuild":
        if "builder_config" in config:
            build = network = config["builder_config"]
            plugins = config.get("plugin_config") or {}
            sizes = [build.get("tensor_parallel"), build.get("pipeline_parallel")]
        else:
            build = config["build_config"]
            network = config["pretrained_config"]
            plugins = build.get("plugin_config") or {}
            sizes = [network.get("mapping", {}).get(f"{kind}_size") for kind in ("tp", "pp", "cp")]
        max_input = int(build.get("max_input_len") or 1024)
        packed = plugins.get("context_fmha") and plugins.get("remove_input_padding")
        return cls(
            version=config.get("version"),
            world_size=math.prod(int(size or 1) for size in sizes),
            max_batch_size=int(build["max_batch_size"]),
            max_seq_len=int(build.get("max_seq_len") or max_input + build["max_output_len"]),
            max_input_len=max_input,
            max_packed_tokens=build.get("max_num_tokens") if packed else None,
            vocab_size=network.get("vocab_size"),
            can_chunk_context=bool(plugins.get("use_paged_context_fmha")),
        )

    def limits(self, *, chunked_context: bool) -> Limits:
        longest = self.max_seq_len - 1
        if not (chunked_context and self.can_chunk_context):
            longest = min(longest, self.max_packed_tokens or self.max_input_len)
        return Limits(self.max_seq_len, longest, self.vocab_size)

    def check_files(self, model: Model) -> None:
        """Refuse a folder that lacks an .engine file for one of its GPUs."""
        found = len(list(model.folder.glob("*.engine")))
        if found == 0:
            raise CorruptWeights(
                f"{model.name} has no .engine file. Use the whole output folder of trtllm-build."
            )
        if found < self.world_size:
            raise WorldSizeMismatch(
                f"{model.name} was built for {self.world_size} GPUs but has {found} .engine "
                "files. Add the missing ranks."
            )
