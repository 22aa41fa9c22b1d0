"""The project as users get it: a wheel, a Git URL, and the files and packages of each image."""

import fnmatch
import io
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from cog_llm.cog.scaffold.files import WHEEL
from cog_llm.cog.scaffold.wheel import wheel_bytes
from cog_llm.cog.server import _wait_until_ready
from cog_llm.cog.streaming import KNOWN_VERSION
from cog_llm.engines.registry import LAUNCHABLE
from cog_llm.system import package_data
from cog_llm.system.net import free_port
from cog_llm.system.process import Child, RunFolder

from . import reference
from .support import ROOT, SMOLLM2
from .support.cog_client import CogClient
from .support.file_server import FileServer
from .support.gpu_machine import GpuMachine, write_engine
from .support.processes import Server, assert_refused, run_cli
from .support.tiny_adapters import write_adapter, write_smollm2_adapter

UV = Path(sys.executable).with_name("uv")


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """One environment for all the tests, so that the packages they share are compiled once."""
    folder = tmp_path_factory.mktemp("installs") / "vénv"
    run(UV, "venv", "--quiet", "--python", sys.executable, folder)
    return folder


def install_only(venv, *requirements, cwd=None):
    """Install these, remove every other package, and return the folder of programs."""
    options = ["--quiet", "--exact", "--reinstall-package", "cog-llm"]
    run(UV, "pip", "install", "--python", venv / "bin" / "python", *options, *requirements, cwd=cwd)
    return venv / "bin"


@pytest.fixture
def source(tmp_path):
    """The files that an image gets."""
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    patterns = [line.removeprefix("**/") for line in lines if not line.startswith("#")]

    def ignored(folder, names):
        active = patterns if Path(folder) == ROOT else ["__pycache__"]
        return [name for name in names if any(fnmatch.fnmatch(name, p) for p in active)]

    return shutil.copytree(ROOT, tmp_path / "src", ignore=ignored)


@pytest.mark.slow
async def test_an_install_from_git_runs_from_another_folder(tmp_path, venv, source, tiny_model):
    """The installer builds a wheel of the checkout, so this covers a wheel too."""
    for words in ("init -q", "add .", "-c user.name=t -c user.email=t@t.invalid commit -qm t"):
        run("git", *words.split(), cwd=source)
    programs = install_only(venv, f"git+{source.as_uri()}", "-c", ROOT / "requirements.txt")
    command = [programs / "cog-llm"]
    shutil.rmtree(source)
    settings = ("--model", tiny_model, "--defaults", "{temperature: 0, max_tokens: 8}")
    result = run_cli("predict", "red", *settings, "--launcher", "mpirun", command=command)
    assert result.returncode == 0, result.stderr
    with Server("--api", "cog", *settings, command=command) as server:
        assert await CogClient(server.url).text(prompt="red") + "\n" == result.stdout
    assert run_cli("init", "project", command=command).returncode == 0
    assert (tmp_path / "project" / WHEEL).read_bytes() == wheel_bytes()


def test_a_built_wheel_has_the_same_files_as_a_projects_wheel(tmp_path, source):
    def package_files(wheel):
        with zipfile.ZipFile(wheel) as archive:
            return {n: archive.read(n) for n in archive.namelist() if n.startswith("cog_llm/")}

    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=source)
    built = package_files(next(tmp_path.glob("*.whl")))
    assert built.keys() >= {f"cog_llm/_shipped/{name}" for name in package_data.FILES}
    assert built == package_files(io.BytesIO(wheel_bytes()))


@pytest.mark.slow
async def test_from_init_to_a_tuned_reply_streamed_from_a_packed_url(tmp_path, venv):
    """With only what the project's image would install, and started as the image starts."""
    row = reference.load("lora.json")["smollm2-0"]
    project = tmp_path / "my model"
    packed = run_cli("pack", write_smollm2_adapter(tmp_path / "lora", SMOLLM2), "-o", "tuned.tar")
    checksum = re.search(r"sha256: (\w+)", packed.stdout)[1]
    with FileServer({"/tuned.tar": (tmp_path / "tuned.tar").read_bytes()}) as files:
        flags = ["--model", f"{files.url}/tuned.tar#sha256={checksum}"]
        flags += ["--defaults", f"{{temperature: 0, max_tokens: {row['max_tokens']}}}"]
        assert run_cli("init", project, *flags).returncode == 0
        source = (project / "predict.py").read_text()
        source = source.replace("self,\n", "self,\n        loud: bool = False,\n")
        (project / "predict.py").write_text(
            source.replace("yield text", "yield text.upper() if loud else text")
        )
        programs = install_only(venv, "-r", "requirements.txt", cwd=project)
        env = {"HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": str(project / ".cache")}
        with Server("--api", "cog", command=[programs / "cog-llm"], env=env, cwd=project) as server:
            async with CogClient(server.url).stream(prompt=row["prompt"], loud=True) as events:
                seen = [event async for event in events]
    names = [name for name, _ in seen]
    assert names[: names.index("metric")].count("output") > 3
    assert "".join(seen[-1][1]["output"]) == row["text"].upper()

    port = free_port()
    env |= {"PATH": f"{programs}:{os.defpath}", "PORT": str(port)}
    env["COG_PREDICT_TYPE_STUB"] = yaml.safe_load((project / "cog.yaml").read_text())["run"]
    command = [programs / "python", "-m", "cog.server.http", "--host", "127.0.0.1"]
    image = Child(command, RunFolder(), env=env, cwd=project)
    cog = CogClient(f"http://127.0.0.1:{port}")
    try:
        await _wait_until_ready(image, str(cog.http.base_url))
        assert await cog.text(prompt=row["prompt"]) == row["text"]
    finally:
        await image.stop()


@pytest.mark.slow
async def test_the_gpu_path_runs_with_only_its_own_requirements(tmp_path, venv, source, tiny_model):
    python = install_only(venv, "--no-deps", "-r", source / "requirements-gpu.txt") / "python"
    packages = [path.name for path in venv.glob("lib/*/site-packages/*")]
    assert "cog" in packages
    assert not [name for name in packages if name.startswith(("openvino", "cog_llm"))]
    command = [python, "-m", "cog_llm"]
    env = GpuMachine(tmp_path / "machine").env
    assert_refused(run_cli("predict", "Hi", command=command, env=env, cwd=source), "E1000")
    lora = write_adapter(tmp_path / "lora", base=tiny_model)
    words = ("pack", lora, "--engine", "vllm", "-o", "m.tar")
    merged = run_cli(*words, command=command, env={"PYTHONPATH": str(source)})
    assert merged.returncode == 0, merged.stderr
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
    assert f"\ncoglet=={KNOWN_VERSION}." in pins
    assert "://" not in pins


def test_the_gpu_image_has_a_base_for_every_gpu_engine():
    stages = re.findall(r"^FROM \S+ AS for-(\S+)$", (ROOT / "Dockerfile.gpu").read_text(), re.M)
    assert set(stages) == LAUNCHABLE.keys() - {"openvino"}
