"""The project as users get it: a wheel, a Git URL, and the files and packages of each image."""

import fnmatch
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from cog_llm.engines.registry import LAUNCHABLE

from .support import ROOT
from .support.cog_client import CogClient
from .support.gpu_machine import GpuMachine, write_engine
from .support.processes import Server, assert_refused, run_cli

UV = Path(sys.executable).with_name("uv")


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def new_venv(folder, *requirements):
    run(UV, "venv", "--quiet", "--python", sys.executable, folder)
    run(UV, "pip", "install", "--quiet", "--python", folder / "bin" / "python", *requirements)
    return folder / "bin"


@pytest.fixture
def source(tmp_path):
    """The files that an image gets."""
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    patterns = [line.removeprefix("**/") for line in lines if not line.startswith("#")]

    def ignored(folder, names):
        active = patterns if Path(folder) == ROOT else ["__pycache__"]
        return [name for name in names if any(fnmatch.fnmatch(name, p) for p in active)]

    return shutil.copytree(ROOT, tmp_path / "src", ignore=ignored)


@pytest.mark.parametrize("form", ["wheel", "git"])
async def test_an_install_runs_from_another_folder(tmp_path, source, tiny_model, form):
    if form == "wheel":
        run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=source)
        requirement = next(tmp_path.glob("*.whl"))
    else:
        for words in ("init -q", "add .", "-c user.name=t -c user.email=t@t.invalid commit -qm t"):
            run("git", *words.split(), cwd=source)
        requirement = f"git+{source.as_uri()}"
    command = [
        new_venv(tmp_path / "vénv", requirement, "-c", ROOT / "requirements.txt") / "cog-llm"
    ]
    shutil.rmtree(source)
    settings = ("--model", tiny_model, "--defaults", "{temperature: 0, max_tokens: 8}")
    result = run_cli("predict", "red", *settings, "--launcher", "mpirun", command=command)
    assert result.returncode == 0, result.stderr
    with Server("--api", "cog", *settings, command=command) as server:
        assert await CogClient(server.url).text(prompt="red") + "\n" == result.stdout


async def test_the_gpu_path_runs_with_only_its_own_requirements(tmp_path, source):
    python = (
        new_venv(tmp_path / "venv", "--no-deps", "-r", source / "requirements-gpu.txt") / "python"
    )
    assert not list((tmp_path / "venv").glob("lib/*/site-packages/openvino*"))
    command, env = [python, "-m", "cog_llm"], GpuMachine(tmp_path / "machine").env
    assert_refused(run_cli("predict", "Hi", command=command, env=env, cwd=source), "E1000")
    write_engine(source / "weights")  # baked in
    (source / "config.yaml").write_text("model: weights")
    with Server("--api", "cog", command=command, env=env, cwd=source) as server:
        assert await CogClient(server.url).text(prompt="red green") == " red green"


@pytest.mark.parametrize("name", ["cog.yaml", "cog.gpu.yaml"])
def test_each_cog_config_names_files_that_the_image_has(source, name):
    config = yaml.safe_load((source / name).read_text())
    assert config["run"] == "predict.py:Predictor"
    pins = (source / config["build"].get("python_requirements", "requirements-gpu.txt")).read_text()
    assert f"cog=={config['build'].get('sdk_version', '')}" in pins
    assert "torch" not in pins
    assert "://" not in pins


def test_the_gpu_image_has_a_base_for_every_gpu_engine():
    stages = re.findall(r"^FROM \S+ AS for-(\S+)$", (ROOT / "Dockerfile.gpu").read_text(), re.M)
    assert set(stages) == LAUNCHABLE.keys() - {"openvino"}
