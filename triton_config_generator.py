#!/usr/bin/env python3
"""cog-triton's names for writing Triton configs. The predictor itself needs none of this."""

import argparse
from pathlib import Path
from typing import Any

import yaml

from cog_llm.config.cog_triton import SECTIONS
from cog_llm.config.files import parse_yaml, read_text
from cog_llm.engines.tensorrt.cog_triton import generate_configs
from cog_llm.errors import CogLLMError
from cog_llm.system.log import show_logs

__all__ = ["generate_configs", "load_yaml_config", "main"]


def load_yaml_config(yaml_file: str | Path) -> Any:
    """Read a cog-triton config, with YAML's own types."""
    return parse_yaml(read_text(Path(yaml_file)), str(yaml_file), SECTIONS, yaml.SafeLoader)


def main(yaml_file: str | Path) -> None:
    """Fill in the Triton config templates that a config file names."""
    generate_configs(load_yaml_config(yaml_file))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fill in Triton config templates from a config.")
    parser.add_argument("yaml_file")
    show_logs()
    try:
        main(parser.parse_args().yaml_file)
    except CogLLMError as error:
        raise SystemExit(str(error)) from None
