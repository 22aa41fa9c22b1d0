"""Models, doubles and helpers that the tests and benchmarks share."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
