"""What looks like a field is filled, fails its row, or is named in a warning."""

import pytest

from cog_llm import errors
from cog_llm.batch.template import Template

from .support import said, write

ROW = {"q": "Q", "opts": ["x", "y"], "choices": {"text": ["t"], "a b": 1}, "price": 1.5}
ROW |= {"a.b": "dot", "opts[9]": "flat", "2024_sales": "many", "q1:_why?": "so", "n": "7"}
ROW |= {"json": '["x", {"k": "é"}]', "pandas": "['x', \"y's\"]", "numpy": "['x' 'y']"}


def filled(text):
    return Template(text, ROW).fill(ROW)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{q} A. {opts[0]} B. {opts[1]}", "Q A. x B. y"),
        ("{opts[-1]} {{q}}", "y {q}"),
        ("{choices.text[0]} {choices[text][0]} {choices['a b']}", "t t 1"),
        ("{a.b} {opts[9]}", "dot flat"),
        ("{json[1].k} {pandas[1]}", "é y's"),
        ("{price:.2f} {n:03} {n:d} {q:>3} {q!r}", "1.50 007 7   Q 'Q'"),
        ("{2024 Sales} {Q1: why?} { q }", "many so Q"),
        ('{"a": "{opts[0]}", "b": {"c": {opts}}}', '{"a": "x", "b": {"c": ["x", "y"]}}'),
        ("{q} {name: string}", "Q {name: string}"),
    ],
)
def test_fields(text, expected):
    assert filled(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "{opts[2]}",
        "{opts[\x1d1]}",
        "{q[0]}",
        "{numpy[0]}",
        "{choices.no}",
        "{q.__class__}",
        "{q:.2f}",
        "{q:03}",
    ],
)
def test_a_field_that_the_row_cannot_fill(text):
    with pytest.raises(errors.BadRow):
        filled(text)


@pytest.mark.parametrize(
    ("text", "unfilled"),
    [
        ("{q} {} {0}", ["{}", "{0}"]),
        ("{q} {{ price }}", ["{ price }"]),
        ("{q} {opts", ["{opts"]),
        ("{q} {{other}}", []),
        ('{q} {"a": {"b": 1}}', []),
    ],
)
def test_braces_that_go_to_the_model(text, unfilled):
    assert Template(text, ROW).unfilled() == unfilled


async def test_in_a_job(batch, caplog):
    write("a.csv", '1st,opts\none,"[""a"", ""b""]"\ntwo,"[""a""]"\n')
    lines = await batch("a.csv", "--template", "{1st} {opts[1]} {2nd}")
    assert said(lines) == ["one b {2nd}", "E1402"]
    assert "not filled, and go to the model: '{2nd}'" in caplog.text
    with pytest.raises(errors.MissingColumn, match="'opt'"):
        await batch("a.csv", "--template", "{1st} {opt[1]}", output="other")
