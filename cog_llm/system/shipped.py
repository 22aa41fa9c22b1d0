"""Where `predict.py` and the Triton templates are, in a checkout or an installed wheel."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
# The folder that makes `import cog_llm` work in a child process, installed or not.
IMPORT_ROOT = PACKAGE.parent

_ROOT = PACKAGE / "_shipped" if (PACKAGE / "_shipped").is_dir() else IMPORT_ROOT
PREDICTOR = _ROOT / "predict.py"
TRITON_MODELS = _ROOT / "triton_model_repo"
