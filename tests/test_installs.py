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

from cog_llm.cog.scaffold import wheel
from cog_llm.cog.scaffold.files import WHEEL
from cog_llm.cog.scaffold.wheel import wheel_bytes
from cog_llm.cog.streaming import KNOWN_VERSION
from cog_llm.engines.registry import LAUNCHABLE
from cog_llm.system import package_data

from . import reference
from .support import ROOT, SMOLLM2
from .support.cog_client import CogClient
from .support.file_server import FileServer
from .support.gpu_machine import GpuMachine, write_engine
from .support.hub import publish
from .support.image_command import as_its_image, train, weights_of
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
    def package_files(file):
        with zipfile.ZipFile(file) as archive:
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

    async with as_its_image(project, programs, env) as cog:
        assert await cog.text(prompt=row["prompt"]) == row["text"]


def commands_under(heading):
    """The cog-llm commands in one section of the walk, as a script."""
    page = (ROOT / "docs" / "deploying.md").read_text()
    section = re.split(r"^#+ ", page.partition(f"# {heading}\n")[2], flags=re.M)[0]
    lines = "".join(re.findall(r"^```sh\n(.*?)^```", section, re.M | re.S)).splitlines()
    commands = [line for line in lines if line.startswith(("cog-llm ", "cd "))]
    assert commands, heading
    return "\n".join(commands)


@pytest.mark.slow
async def test_the_walk_runs_as_written_for_each_of_its_three_ways(tmp_path, venv, tiny_model, s3):
    (tmp_path / wheel.NAME).write_bytes(wheel_bytes())
    programs = install_only(venv, tmp_path / wheel.NAME, "-r", ROOT / "requirements.txt")
    adapter = write_adapter(tmp_path / "my-adapter", base="org/name")
    greedy = {"prompt": "Why is the sky blue?", "temperature": 0, "max_tokens": 12}

    check = commands_under("3. Check it")

    def walk(*commands):
        script = "\n".join(commands).replace("YOUR-BUCKET", "public")
        script = script.replace("https://YOUR-HOST", f"{s3.url}/public")
        script = script.replace("OWNER/BASE", "org/name")
        result = run_cli("-ec", script, command=["sh"], env=env)
        assert result.returncode == 0, result.stderr
        return result.stdout

    async def reply_of_the_image(**variables):
        bare = {"HOME": str(tmp_path / "container"), "HF_HUB_OFFLINE": "1"} | variables
        async with as_its_image(tmp_path / "my-model", programs, bare) as cog:
            prediction = await cog.predict(**greedy)
        shutil.rmtree(tmp_path / "my-model")
        assert re.search(r"Weights: .* adapter \S*my-adapter", prediction["logs"])
        return prediction["output"]

    with FileServer() as hub:
        publish(hub, tiny_model)
        publish(hub, adapter, repo="org/my-adapter")
        env = {"PATH": f"{programs}:{os.defpath}", "HF_ENDPOINT": hub.url}
        env |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "COG_LLM_DEFAULTS": "{max_tokens: 4}"}
        walk(commands_under("1. Try it"), commands_under("In the image"), check)
        baked = await reply_of_the_image()
        pack, init = commands_under("At a URL").splitlines()
        digest = re.search(r"model: s3://public/tuned.tar#sha256=(\w+)", walk(pack))[1]
        walk(init.replace("DIGEST", digest), check)
        fetched = await reply_of_the_image()
        walk(commands_under("Through a training"))
        async with as_its_image(tmp_path / "my-model", programs, env, "train") as cog:
            hub.files["/weights.tar"] = weights_of(await train(cog, model="org/my-adapter"))
        trained = await reply_of_the_image(COG_WEIGHTS=f"{hub.url}/weights.tar")
    assert "".join(baked) == "".join(fetched) == "".join(trained)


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
