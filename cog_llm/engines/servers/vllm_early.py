"""Starting vLLM on a model's small files, while its weights download.

vLLM decides some things from the weights' names and headers, long before it loads them. Wherever
it would decide otherwise without them, it must start in the usual way.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...weights.model import Model, copy_files, have_same_small_files, small_files
from . import waiting_loader

# vLLM keys its compile cache by the model's path, so every model gets this link in the run folder.
MODEL_LINK = "./weights"
_PREVIEW = "preview"
_READY = "weights-ready"
_PLUGIN = "cog_llm_waiting_loader"
# The others, such as AWQ and GPTQ, read the headers to find the layers that are quantised.
_PLAIN_QUANTISATIONS = (None, "fp8", "compressed-tensors", "mxfp4")
# With the first, code would run before its checksum has matched. The others change what is loaded.
_OBSTACLES = ("trust_remote_code", "config", "load_format", "config_format", "hf_config_path")
_OTHER_LAYOUTS = ("params.json", "modules.json")  # Mistral's, and sentence-transformers'


def can_start_on(preview: Model, args: Mapping[str, Any]) -> bool:
    """Say whether the small files and the flags tell vLLM all that it needs before it loads."""
    config = preview.config()
    stated = config.get("quantization_config") or config.get("compression_config") or {}
    method = stated.get("quant_method") if isinstance(stated, dict) else "unknown"
    flags = [key for key, value in args.items() if value]  # which may be shortened
    is_blocked = any(obstacle.startswith(flag) for obstacle in _OBSTACLES for flag in flags)
    return (
        bool(config.get("dtype") or config.get("torch_dtype"))
        and method in _PLAIN_QUANTISATIONS
        and args.get("quantization") in _PLAIN_QUANTISATIONS
        and not is_blocked
        and not any((preview.folder / name).exists() for name in _OTHER_LAYOUTS)
    )


def install_preview(preview: Model, folder: Path, modules: Path) -> dict[str, str]:
    """Put the small files and the waiting loader in a run folder. Return the loader's variables."""
    (folder / _PREVIEW).mkdir()
    copy_files(small_files(preview.folder), preview.folder, folder / _PREVIEW)
    (folder / MODEL_LINK).symlink_to(_PREVIEW)
    shutil.copyfile(waiting_loader.__file__, modules / f"{_PLUGIN}.py")
    about = modules / f"{_PLUGIN}-1.dist-info"
    about.mkdir()
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {_PLUGIN}\nVersion: 1\n")
    entry_point = f"{_PLUGIN} = {_PLUGIN}:{waiting_loader.register.__name__}"
    (about / "entry_points.txt").write_text(f"[vllm.general_plugins]\n{entry_point}\n")
    return {waiting_loader.VARIABLE: str(folder / _READY)}


def hand_over(model: Model, folder: Path) -> bool:
    """Let the server in a run folder load the model, unless the preview has misled it."""
    if not have_same_small_files(folder / _PREVIEW, model.folder):
        return False
    if any(model.folder.glob("consolidated*.safetensors")) or _is_wrongly_tied(model):
        return False
    link = folder / "new-link"
    link.symlink_to(model.folder.absolute())
    link.replace(folder / MODEL_LINK)
    (folder / _READY).touch()
    return True


def _is_wrongly_tied(model: Model) -> bool:
    """Say whether the config may tie a head to the embeddings that differs from them.

    vLLM unties it if it sees the tensor. See maybe_untie_word_embeddings in vllm/config/model.py.
    """
    from ...weights.tensors import list_tensors

    if model.config().get("tie_word_embeddings") is False:
        return False
    paths = model.folder.glob("[!.]*.safetensors")
    tensors = {name: tensor for path in paths for name, tensor in list_tensors(path).items()}
    heads = [tensors[name] for name in tensors if name.endswith("lm_head.weight")]
    tables = [tensors[name] for name in tensors if name.endswith("embed_tokens.weight")]
    return not all(any(map(head.has_bytes_of, tables)) for head in heads)
