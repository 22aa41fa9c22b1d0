import asyncio
import json
import re
import socket

import pytest

from cog_llm import cli, errors
from cog_llm.cli import doctor, main
from cog_llm.cli.checks import a_stream_survives_a_crash, checks_for
from cog_llm.cli.input_flags import read_input_flags
from cog_llm.cli.setting_flags import USED_BY, flag_of
from cog_llm.config.settings import SETTINGS
from cog_llm.request.options import TYPES

from . import reference
from .support import SMOLLM2
from .support.gpu_machine import GpuMachine, write_engine
from .support.processes import assert_refused, reach_engine, run_cli

PARROTS = reference.load("smollm2.json")["Repeat exactly: ok 🦜 鬱 naïve"]


@pytest.mark.slow
def test_predict_writes_the_text_to_stdout_and_all_else_to_stderr(tmp_path):
    (tmp_path / "config.yaml").write_text(f"model: {SMOLLM2}\ndefaults:\n  temperature: 0\n")
    arguments = ("predict", "-", "-i", f"max_tokens={PARROTS['max_tokens']}")
    result = run_cli(*arguments, input=PARROTS["prompt"], env={"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stdout) == (0, PARROTS["text"] + "\n")
    assert result.stderr.endswith("Finish reason: length\n")


@pytest.mark.slow
async def test_an_error_after_loading_is_one_coded_line(tiny_model, triton):
    flags = ("-i", "prompt_template=x", "--model", tiny_model, "--engine-url", triton.url)
    result = await asyncio.to_thread(run_cli, "predict", "Hi", *flags)
    assert_refused(result, "E1003 BadPromptTemplate")
    assert result.stdout == ""


@pytest.mark.slow
def test_serve_exits_when_setup_fails(tmp_path):
    (tmp_path / "empty").mkdir()
    result = run_cli("serve", "--api", "cog", "--port", 0, "--model", "empty")
    assert_refused(result, "E1000")
    assert result.stderr.splitlines()[-1].endswith("name another model.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "E1100"),
        (["predict"], "E1001"),
        (["predict", "Why", "is", "it"], "E1100.*quotes"),
        (["predict", "Hi", "-i", "temprature=1"], "E1100.*'temperature'"),
        (["predict", "Hi", "-i", "temperature"], "E1100.*name=value"),
        (["predict", "Hi", "-i", "temperature=hot"], "E1100.*from 0 to 5"),
        (["predict", "Hi", "-i", "temperature=nan"], "E1100"),
        (["predict", "Hi", "-i", "prompt=again"], "E1100.*twice"),
        (["predict", "-i", "messages=[{"], "E1100.*JSON"),
        (["predict", "-i", "prompt=@missing.txt"], "E1100.*missing.txt"),
        (["predict", "bad \udcff byte"], "E1100.*UTF-8"),
        (["predict", "Hi", "--modle", "x"], "E1100.*'--model'"),
        (["predict", "Hi", "--temperature", "0"], "E1100.*-i name=value"),
        (["predict", "Hi", "--precision", "f8"], "E1300.*precision"),
        (["predict", "Hi", "--model", "./missing"], "E1000"),
        (["serve", "--api", "cog", "--port", "99999"], "E1100.*--port"),
    ],
)
def test_a_refusal_is_coded_and_exits_with_2(capsys, arguments, message):
    assert main(arguments) == 2
    output = capsys.readouterr()
    assert re.match(message, output.err.splitlines()[-1])
    assert output.out == ""


def help_of(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    return capsys.readouterr().out


def listed_flags(text):
    return set(re.findall(r"^  (--[\w-]+)", text.partition("\nsettings:")[2], re.MULTILINE))


@pytest.mark.parametrize("command", USED_BY)
def test_help_lists_the_settings_that_the_command_uses(command, capsys):
    text = help_of(command, capsys)
    assert listed_flags(text) == set(map(flag_of, USED_BY[command]))
    usage = text.partition("\n\n")[0]
    assert usage.endswith("[SETTINGS]")
    assert "--cache-dir" not in usage


def test_help_groups_the_settings_and_shows_their_defaults(capsys):
    text = help_of("serve", capsys)
    assert listed_flags(text) == {"--config", *map(flag_of, SETTINGS)}
    paragraphs = [" ".join(paragraph.split()) for paragraph in text.split("\n\n")]
    (load,) = [words for words in paragraphs if words.startswith("load and recovery settings:")]
    assert "--max-concurrency N requests in the engine at once (default: 64)" in load
    assert "(default: 0.04)" in load
    assert "--api-key" not in load
    assert "--api-key" not in help_of("predict", capsys)
    cache = help_of("cache", capsys)
    assert listed_flags(cache) == {"--config", "--cache-dir", "--model", "--log-level"}
    assert "engine settings" not in cache
    assert "settings" not in help_of("bench", capsys)


def test_a_setting_that_the_command_does_not_use_passes_with_a_warning(capsys):
    assert main(["cache", "list", "--cache-dir", "here", "--api-key", "secret"]) == 0
    output = capsys.readouterr()
    assert output.out.endswith("here\n")
    assert output.err == "`cog-llm cache` does not use --api-key.\n"


@pytest.mark.parametrize("api", ["cog", "openai"])
def test_a_taken_port_is_reported_before_the_model_loads(capsys, api):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--api", api, "--port", str(taken.getsockname()[1])]) == 2
    assert "already in use" in capsys.readouterr().err


def test_inputs_are_typed_by_the_signature(tmp_path):
    chat = [{"role": "user", "content": "é"}]
    (tmp_path / "chat.json").write_text(json.dumps(chat, ensure_ascii=False), encoding="utf-16")
    pairs = ["prompt=007", "system_prompt=@@you a=b", "seed=0", "top_p=.5", "messages=@chat.json"]
    pairs += ["stop=,", "stop=1", 'stop=["a","b"]', "log_performance_metrics=True"]
    assert read_input_flags(pairs, TYPES) == {
        "prompt": "007",
        "system_prompt": "@you a=b",
        "seed": 0,
        "top_p": 0.5,
        "messages": chat,
        "stop": [",", "1", "a", "b"],
        "log_performance_metrics": True,
    }


@pytest.mark.slow
def test_doctor_names_what_each_engine_lacks_and_downloads_nothing(tmp_path):
    result = run_cli("doctor", "--cache-dir", "cache", env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 0
    assert re.search(r"openvino +can run", result.stdout)
    assert re.search(r"tensorrt-llm +cannot run.*No NVIDIA GPU", result.stdout)
    assert "not checked" in result.stdout
    assert not (tmp_path / "cache").exists()


@pytest.mark.slow
def test_doctor_says_whether_the_config_and_the_weights_fit(tmp_path):
    env = GpuMachine(tmp_path / "machine").env | {"COG_WEIGHTS": str(write_engine(tmp_path / "e"))}
    fits = run_cli("doctor", env=env)
    wrong = run_cli("doctor", "--world-size", 2, env=env)
    assert (fits.returncode, wrong.returncode) == (0, 1)
    assert "256 tokens; prompts of up to 128" in fits.stdout
    assert "E1311" in wrong.stdout


@pytest.mark.slow
async def test_doctor_runs_the_engine_checks_whatever_the_deployments_defaults(
    llm, monkeypatch, capsys
):
    # Each of these alone would make every seed give the same text.
    greedy = "{top_k: 1, top_p: 0.000001, min_p: 1}"
    flags = ["--model", SMOLLM2, "--engine-url", reach_engine(llm, monkeypatch)]
    status = await doctor.run(*cli._parse(["doctor", "--run", *flags, "--defaults", greedy]))
    report = capsys.readouterr().out
    assert status == 0, report
    assert len(re.findall(r"^  ok ", report, re.MULTILINE)) == 6
    assert checks_for(llm)[-1] is a_stream_survives_a_crash  # for an engine that it starts


@pytest.mark.parametrize("text", ["yes,no", "yes|no", "['yes', 'no']", "[1]", '["yes", “no”]'])
def test_several_choices_are_never_taken_for_one(text):
    with pytest.raises(errors.InvalidArgument, match="JSON list"):
        read_input_flags([f"choices={text}"], TYPES)
    pairs = ["choices=1", 'choices=["a, b"]']
    assert read_input_flags(pairs, TYPES) == {"choices": ["1", "a, b"]}
