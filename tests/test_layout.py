import ast
import sys
from pathlib import Path

import pytest

from .support import ROOT
from .support.processes import run_cli

SOURCES = {path: ast.parse(path.read_text()) for path in (ROOT / "cog_llm").rglob("*.py")}


def test_each_folder_imports_only_those_below_it():
    command = [Path(sys.executable).with_name("lint-imports")]
    result = run_cli("--no-cache", command=command, cwd=ROOT)
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
def test_no_front_end_reaches_into_the_pipeline():
    folders = {"batch", "beam", "bench", "cli", "cog", "server"}
    assert not [
        f"{path}:{node.lineno}"
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if path.relative_to(ROOT).parts[1] in folders and getattr(node, "attr", "") == "_pipeline"
    ]
