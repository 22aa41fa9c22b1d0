"""Resume files of version 0.1.0. Its jobs go on with the defaults that they began with."""

import re

from ..errors import JobChanged, brief
from ..request.results import ModelInfo
from .columns import PROMPTS
from .presets import PRESETS
from .reading.records import Object, column_key
from .template import COLUMN_NAME, Template

# Plain rows took no defaults from the model's generation_config.json, and OpenAI's lines no min_p.
_DEFAULTS: dict[str, Object] = {
    "plain": {"temperature": 0.7, "top_p": 0.95, "top_k": 0, "min_p": 0, "repetition_penalty": 1},
    "openai": {"min_p": 0},
}
# For a header without `inputs`. To such a job, a column named after a newer input is only data.
_FIRST_INPUTS = """
    prompt messages image system_prompt prompt_template chat_template_kwargs max_tokens min_tokens
    max_new_tokens min_new_tokens temperature top_p top_k length_penalty presence_penalty
    frequency_penalty repetition_penalty seed stop stop_sequences stop_token_ids ignore_eos n
    include_stop_str_in_output json_schema tools tool_choice log_performance_metrics
""".split()  # noqa: SIM905


def upgrade(header: Object, output: str) -> Object:
    """Return the header in format 2. One without `rules` is from the first release of 0.1.0."""
    job = dict(header["job"])
    is_first_release = "rules" not in header or header["rules"] == 1
    form = job["the form of the rows"]
    defaults = {} if job.get("engine") == "remote" else dict(_DEFAULTS[form])
    job = {f"-i {name}": value for name, value in defaults.items()} | job
    if "--preset" in job and not is_first_release:
        defaults |= PRESETS[job["--preset"]].sampling

    not_inputs = {job.get("--id-column", "id"), *job.pop("--data-column", ())}
    if job.keys() & {"--template", "--prompt-column", "--preset"}:
        not_inputs |= {*PROMPTS, "choices", "regex", "logprobs", job.get("--prompt-column")}
    if "--template" in job:
        template = Template(job["--template"])
        not_inputs |= set(map(column_key, template.columns))
        if is_first_release:
            _check_fields(template, output)
    names = header.get("inputs", _FIRST_INPUTS) if form == "plain" else ()
    input_columns = {name: name for name in names if name not in not_inputs}
    return header | {"job": job, "defaults": defaults, "input_columns": input_columns}


def _check_fields(template: Template, output: str) -> None:
    """Refuse a template with a field that the first release sent to the model unfilled."""
    for field in template.fields:
        if field.conversion or field.spec or not re.fullmatch(COLUMN_NAME, field.path):
            raise JobChanged(
                f"Every row in {output} would now be read differently: the field "
                f"{brief(field.path)} of --template went to the model unfilled. Choose another "
                "-o, or delete the output to start over."
            )


def changed_openai_defaults(job: Object, info: ModelInfo) -> list[str]:
    """Return how the defaults of OpenAI's lines have changed, as for cog-triton's weights."""
    before = {"temperature": 1.0, "top_p": 1.0, **info.generation_config}
    if before.get("do_sample") is False:
        before["temperature"] = 0
    return [
        f"the default {name} was {before.get(name)} and is now {value}"
        for name, value in info.sampling_defaults.items()
        if f"-i {name}" not in job and before.get(name) != value
    ]
