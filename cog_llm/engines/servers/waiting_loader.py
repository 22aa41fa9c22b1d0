"""A vLLM plugin whose model loader waits for weights that are still downloading.

This file is copied to where vLLM imports it, in an environment that does not have cog-llm.
https://docs.vllm.ai/en/latest/design/plugin_system.html
"""

import copy
import os
import time
from pathlib import Path
from typing import Any

LOAD_FORMAT = "cog_llm_waiting"
VARIABLE = "COG_LLM_RUN_READY"  # names the file that appears once the weights are verified


def register() -> None:
    """Add the loader to vLLM, which calls this in each of its processes."""
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    class WaitingLoader(DefaultModelLoader):  # type: ignore[misc]
        def __init__(self, load_config: Any) -> None:
            usual = copy.copy(load_config)
            usual.load_format = "auto"
            super().__init__(usual)

        def load_weights(self, *arguments: Any, **keywords: Any) -> Any:
            while not Path(os.environ[VARIABLE]).exists():
                time.sleep(0.02)
            return super().load_weights(*arguments, **keywords)

    register_model_loader(LOAD_FORMAT)(WaitingLoader)
