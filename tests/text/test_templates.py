import logging
import random

import pytest

from cog_llm.errors import BadPromptTemplate, LimitExceeded, PromptTemplateError
from cog_llm.system.log import logger
from cog_llm.text.templates import format_prompt


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("[INST] {system_prompt} {prompt} [/INST]", "[INST] S P [/INST]"),
        ("{{prompt}} {prompt} {{}}", "{prompt} P {}"),
        ('Reply as {"a": 1}. {prompt}', 'Reply as {"a": 1}. P'),
        ('{"a": {"b": "{prompt}"}}', '{"a": {"b": "P"}}'),
        ("{} {0} { prompt } {prompt} }{", "{} {0} { prompt } P }{"),
        ("", "P"),
        (None, "P"),
    ],
)
def test_fields_are_filled_and_other_braces_stay(template, expected):
    assert format_prompt("P", template, "S") == expected


@pytest.mark.parametrize("template", ["{prompt} {system_prompt}", "{ {prompt} {system_prompt}"])
def test_braces_in_the_values_are_never_interpreted(template):
    filled = format_prompt("{system_prompt} {{", template, "{prompt} {x}")
    assert filled.endswith("{system_prompt} {{ {prompt} {x}")


@pytest.mark.parametrize(
    "field", ["{name}", "{prompt.__class__}", "{prompt[0]}", "{prompt:>99999999}", "{prompt!r}"]
)
def test_any_other_field_is_refused(field):
    with pytest.raises(PromptTemplateError, match="E1004"):
        format_prompt("P", "{prompt} " + field, None)


@pytest.mark.parametrize("template", ["no field", "{{prompt}}", "{system_prompt}"])
def test_an_unused_prompt_is_refused(template):
    with pytest.raises(BadPromptTemplate, match="E1003"):
        format_prompt("P", template, None)


def test_a_template_alone_can_be_the_prompt():
    assert format_prompt("", "Once upon", None) == "Once upon"


def test_an_unused_system_prompt_is_logged(caplog):
    assert format_prompt("P", "{prompt}", "S") == "P"
    assert "system prompt is not used" in caplog.text


def test_a_template_cannot_multiply_a_prompt_without_bound():
    with pytest.raises(LimitExceeded):
        format_prompt("x" * 10**6, "{prompt}" * 10**5, None)


def test_valid_format_strings_render_as_str_format_does(caplog):
    caplog.set_level(logging.ERROR, logger.name)
    rng = random.Random(4)
    parts = ["{prompt}", "{system_prompt}", "{{", "}}", "a", " ", '"', ":", "prompt", "\n"]
    for _ in range(3000):
        template = "".join(rng.choices(parts, k=rng.randrange(8))) + "{prompt}"
        expected = template.format(prompt="{P}", system_prompt="}S{")
        assert format_prompt("{P}", template, "}S{") == expected
