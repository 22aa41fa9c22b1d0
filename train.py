"""Cog's `train` entry point, which makes a new version of this model from other weights.

It trains nothing. Replicate gives the tarball that it returns to the new version, as COG_WEIGHTS.
"""

from cog import BaseModel, Input, Path, Secret

from cog_llm.cog.training import pack_weights


class TrainingOutput(BaseModel):
    weights: Path


async def train(
    model: str = Input(
        description="A model or an adapter: a Hugging Face id, or a tarball's or GGUF file's URL.",
    ),
    revision: str | None = Input(
        description="The branch, tag or commit of a Hugging Face model.",
        default=None,
    ),
    lora: str | None = Input(
        description="A LoRA adapter to merge into it: a Hugging Face id, or the URL of a tarball.",
        default=None,
    ),
    hf_token: Secret | None = Input(
        description="A Hugging Face token, for a gated or private model. It is not stored.",
        default=None,
    ),
) -> TrainingOutput:
    token = hf_token.get_secret_value() if hf_token else None
    tarball = await pack_weights(model, revision, lora, token)
    return TrainingOutput(weights=Path(tarball))  # type: ignore[call-arg]
