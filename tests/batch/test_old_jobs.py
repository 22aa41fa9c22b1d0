"""Jobs that version 0.1.0 began. Users have such files: change the code, never a fixture.

`first_rules` and `format_1` are of its first release, and `second_release` of its second.
"""

import json
import shutil
from pathlib import Path

import pytest

from cog_llm import LLM, errors

from .support import RESUME, files, results, said, write


@pytest.fixture
def restore(tiny_model):
    def copy(folder, output, lines=None, model=tiny_model):
        """Copy a stored job, with the first lines of its output. Returns the whole output."""
        shutil.copytree(Path(__file__).with_name(folder), ".", dirs_exist_ok=True)
        resume = Path(f"{output}.resume")
        resume.write_text(resume.read_text().replace("MODEL", str(model)))
        whole = Path(output).read_bytes()
        write(output, b"".join(whole.splitlines(keepends=True)[:lines]))
        return whole

    return copy


async def assert_refused(job, message):
    before = files()
    with pytest.raises(errors.UserError, match=message):
        await job
    assert files() == before


async def test_an_interrupted_job_keeps_its_results_and_its_seeds(batch, restore, tiny_model):
    restore("format_1", "out.jsonl")
    flags = ("--template", "{prompt}!", "-i", "max_tokens=20", "-i", "stop=END")
    async with LLM(tiny_model, engine_url=batch.triton.url, system_prompt="Be brief.") as llm:
        lines = await batch("rows.csv", *flags, llm=llm)
    assert [line["id"] for line in lines] == ["007", "b", "c", "d"]
    assert said(lines)[::2] == ["kept 007", "kept c"]
    assert [prompt.rpartition(".")[2] for prompt in batch.asked] == ["fourth!", "second!"]
    assert [line["seed"] for line in lines] == [230387208, 830264594, 379285304, 499922444]
    assert json.loads(RESUME.read_text().splitlines()[0])["cog-llm batch"] == 2


async def test_a_line_that_was_skipped_is_a_row_unless_a_flag_skips_it(batch, restore):
    output = "words.out.csv"  # of JSON lines, as that release wrote under any name
    whole = restore("first_rules", output, lines=2)
    flags = ("--prompt-column", "word")
    await assert_refused(
        batch("words.csv", *flags, output=output), r"E1404 .* differently \(id 1\)"
    )
    await batch("words.csv", *flags, "--repeated-header", "skip", output=output)
    assert (Path(output).read_bytes(), batch.asked) == (whole, ["plum"])


async def test_a_field_that_went_to_the_model_unfilled_is_named(batch, restore):
    restore("first_rules", "set.out.jsonl", lines=1)
    flags = ("--preset", "alpaca_eval", "--template", "{instruction} {opts[0]}")
    job = batch("set.jsonl", *flags, "-i", "prompt_template={prompt}", output="set.out.jsonl")
    await assert_refused(job, r"E1404 .* 'opts\[0\]' of --template")


async def test_a_preset_that_set_nothing_still_sets_nothing(batch, restore):
    restore("first_rules", "set.out.jsonl", lines=1)
    resume = Path("set.out.jsonl.resume")
    resume.write_text(resume.read_text().replace(" {opts[0]}", ""))
    flags = ("--preset", "alpaca_eval", "--template", "{instruction}")
    await batch("set.jsonl", *flags, "-i", "prompt_template={prompt}", output="set.out.jsonl")
    (body,) = batch.triton.requests
    assert (body["temperature"], body["request_output_len"]) == (0.7, 512)


async def test_a_job_does_not_take_up_the_models_defaults_halfway(batch, restore, tiny_model):
    model = shutil.copytree(tiny_model, Path("model").absolute())
    write(model / "generation_config.json", '{"temperature": 0.2, "repetition_penalty": 1.3}')
    restore("second_release", "plain.out.csv", lines=2, model=model)

    def sampling():
        body = batch.triton.requests[0]
        return body["temperature"], body.get("repetition_penalty", 1)

    async with LLM(model, engine_url=batch.triton.url) as llm:
        for end in (2, 3):  # the second time from the resume file that this version wrote
            await batch("plain.csv", "--end", end, output="plain.out.csv", llm=llm)
            assert (len(batch.asked), sampling()) == (1, (0.7, 1))
        await batch("plain.csv", output="new.csv", llm=llm)
        assert sampling() == (0.2, 1.3)


async def test_openai_lines_do_not_take_up_cog_tritons_defaults(batch, restore, tiny_model):
    restore("second_release", "openai.out.jsonl", lines=1)
    write("config.yaml", "instantiate:\n  tensorrt_llm:\n    args: {}\n")
    async with LLM(tiny_model, engine_url=batch.triton.url) as llm:
        job = batch("openai.jsonl", output="openai.out.jsonl", llm=llm)
        await assert_refused(job, "E1404 .* temperature was 1.0 and is now 0.7")


@pytest.mark.parametrize(
    ("rows", "flags", "message", "remedy"),
    [
        ("stops.csv", ["--template", "{text}"], r"'stop' \(id '0'\)", ["--input-column", "stop"]),
        ("system.csv", [], "'system'", ["--data-column", "system"]),
        ("short.csv", [], r"differently \(id '0'\)", ["--short-rows", "pad"]),
    ],
)
async def test_a_finished_row_that_would_read_differently_is_named(
    batch, restore, rows, flags, message, remedy
):
    output = rows.replace(".", ".out.")
    whole = restore("second_release", output, lines=2)
    await assert_refused(batch(rows, *flags, output=output), f"E1404 .*{message}.*")
    await batch(rows, *flags, *remedy, output=output)
    assert (Path(output).read_bytes(), len(batch.asked)) == (whole, 1)


async def test_a_guessed_encoding_must_now_be_named(batch, restore):
    output = "russian.out.csv"
    restore("second_release", output, lines=2)
    await assert_refused(batch("russian.csv", output=output), "E1400 .* --encoding")
    job = batch("russian.csv", "--encoding", "cp1251", output=output)
    await assert_refused(job, r"E1404 .* differently \(id '0'\)")
    await batch("russian.csv", "--encoding", "cp1252", output=output)
    assert (len(results(output)), len(batch.asked)) == (2, 1)
