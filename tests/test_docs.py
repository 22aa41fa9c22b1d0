"""The docs match the code, and their links work."""

import re
import runpy

import pytest

from cog_llm import errors, limits
from cog_llm.config import cog_triton
from cog_llm.config.settings import SETTINGS
from cog_llm.server.openai.bodies import ChatBody, CompletionBody
from cog_llm.server.ruler import RulerBody

from .support import ROOT

GENERATED = runpy.run_path(str(ROOT / "scripts" / "generate.py"))["FILES"]
PAGES = sorted((ROOT / "docs").glob("*.md"))
PARAMETERS = {name for body in (ChatBody, CompletionBody, RulerBody) for name in body.model_fields}


def page(name):
    return (ROOT / "docs" / name).read_text()


def prose(path):
    """The text of a Markdown file without its code blocks."""
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(path):
    """The anchors that GitHub gives the headings of a Markdown file."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", GENERATED)
def test_generated_files_are_up_to_date(name):
    text = (ROOT / name).read_text()
    assert GENERATED[name](text) == text, "Run `.venv/bin/python scripts/generate.py`."


@pytest.mark.parametrize(
    ("name", "names"),
    [
        ("settings.md", SETTINGS),
        ("projects.md", cog_triton.VARIABLES),
        ("server.md", PARAMETERS - {"model"}),
    ],
)
def test_every_name_is_documented(name, names):
    assert not set(names) - set(re.findall(r"`(\w+)", page(name)))


def test_every_error_code_has_a_row():
    codes = re.findall(r"^\| (E\d{4}) \|", page("errors.md"), re.MULTILINE)
    assert sorted(codes) == sorted(errors.BY_CODE)


@pytest.mark.parametrize("name", [name for name in vars(limits) if name.startswith("MAX_")])
def test_each_limit_has_a_row_of_its_own(name, monkeypatch):
    monkeypatch.setattr(limits, name, 777 * 2**20)
    old = page("errors.md")
    new = GENERATED["docs/errors.md"](old)
    [row] = set(new.splitlines()) - set(old.splitlines())
    assert row.endswith("| 777 MiB |" if name.endswith("_BYTES") else "| 814,743,552 |")


def test_the_architecture_page_names_files_that_exist():
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", prose(ROOT / "docs" / "architecture.md"))
    files = [*(ROOT / "cog_llm").rglob("*"), *(ROOT / "tests").rglob("*"), *ROOT.glob("*")]
    files += (ROOT / "scripts").iterdir()
    assert len(paths) > 30
    assert not [path for path in paths if not any(file.match(path) for file in files)]


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*\]\(docs/(.*)\) \|", prose(ROOT / "README.md"), re.MULTILINE)
    assert sorted(listed) == [path.name for path in PAGES]


def test_links_lead_to_files_and_headings():
    broken = []
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *PAGES]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(path)):
            target = path.parent / name if name else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{path.name}: {name}#{anchor}")
    assert not broken
