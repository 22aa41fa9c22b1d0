"""The reference tables name everything that the code has."""

import re
import sys

import pytest

from cog_llm import errors, limits
from cog_llm.config import cog_triton
from cog_llm.config.settings import SETTINGS
from cog_llm.server.openai.bodies import ChatBody, CompletionBody
from cog_llm.server.ruler import RulerBody

from .support import ROOT
from .support.processes import run_cli

PARAMETERS = {name for body in (ChatBody, CompletionBody, RulerBody) for name in body.model_fields}


def page(name):
    return (ROOT / "docs" / name).read_text()


@pytest.mark.parametrize(
    ("name", "names"),
    [
        ("settings.md", SETTINGS),
        ("from-cog-triton.md", cog_triton.VARIABLES),
        ("openai.md", PARAMETERS - {"model"}),
    ],
)
def test_every_name_is_documented(name, names):
    assert not set(names) - set(re.findall(r"`(\w+)", page(name)))


def test_what_is_generated_from_the_options_and_the_engines_is_not_stale():
    result = run_cli("--check", command=[sys.executable, ROOT / "scripts" / "generate.py"])
    assert result.returncode == 0, result.stderr


def test_the_table_of_errors_is_that_of_the_code():
    rows = re.findall(r"^\| (E\d{4}) \| `(\w+)` \| (.*) \|$", page("errors.md"), re.MULTILINE)
    assert sorted(rows) == sorted((c, k.__name__, k.__doc__) for c, k in errors.BY_CODE.items())


def test_every_limit_is_stated():
    text = page("reliability.md")
    for name, value in vars(limits).items():
        if name.startswith("MAX_"):
            spellings = (f"{value:,}", f"{value >> 10} KiB", f"{value >> 20} MiB")
            assert any(f" {spelling} " in text for spelling in spellings), name


def test_links_lead_somewhere():
    for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
            text = (path.parent / target if target else path).read_text(errors="replace")
            assert not anchor or f"#-{anchor}\n" in text.lower().replace(" ", "-"), (path, anchor)
