"""Writes what follows from the table of options and from the engines' capabilities.

With --check it writes nothing, and fails if a file is stale.
"""

import re
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from cog_llm.cog.signature import parameters
from cog_llm.engines.capabilities import CHOSEN_TOKENS_ONLY, YES, Support
from cog_llm.engines.registry import ENGINES
from cog_llm.request.options import (
    ALIASES,
    OPTIONS,
    STRUCTURED_OUTPUTS,
    TYPES,
    Offered,
    Option,
    offered_in,
)

ROOT = Path(__file__).parents[1]
_PLACES = {"Cog": Offered.COG, "chat": Offered.CHAT, "completions": Offered.COMPLETIONS}


def _default(option: Option) -> Any:
    return option.neutral if option.default is None else option.default


def keywords(old: str) -> str:
    lines = [old.partition("class ")[0] + "class InputArguments(TypedDict, total=False):"]
    for name in [name for name in TYPES if name != "prompt"]:
        annotation = re.sub(r"[\w.]+\.", "", str(TYPES[name].annotation | None))
        lines.append(f"    {name}: {annotation}")
    return _formatted("\n".join(lines))


def signature(old: str) -> str:
    """Inputs keep their places, and new ones go last."""
    names = dict.fromkeys([*re.findall(r"(\w+): .* = Input\(", old), *offered_in(Offered.COG)])
    start = old.index("        prompt: str")
    end = old.index("    ) -> AsyncConcatenateIterator")
    return _formatted(old[:start] + parameters(names, {}, for_mypy=True) + old[end:])


def _formatted(source: str) -> str:
    command = [sys.executable, "-m", "ruff", "format", "-"]
    return subprocess.check_output(command, input=source, text=True, cwd=ROOT)


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in [header, *rows]]
    return "".join([lines[0], "|" + "---|" * len(header) + "\n", *lines[1:]])


def _in_page(page: str, text: str) -> str:
    before, rest = page.split("<!-- Written by scripts/generate.py -->\n")
    after = rest[rest.index("<!-- End -->") :]
    return f"{before}<!-- Written by scripts/generate.py -->\n{text}{after}"


def _places(offered: Offered) -> str:
    listed = [place for place, flag in _PLACES.items() if flag in offered]
    return "all" if len(listed) == len(_PLACES) else ", ".join(listed)


def inputs_page(old: str) -> str:
    rows = []
    for name, option in OPTIONS.items():
        low, high = map(option.type.schema.get, ("minimum", "maximum"))
        bounds = "" if low is None else f"from {low}" if high is None else f"{low} to {high}"
        default = _default(option)
        shown = f"{default:g}" if type(default) in (int, float) else "true" * (default is True)
        meaning = re.sub(r"'([<{].*?)'|(<\w+>|\{\w+\})", r"`\1\2`", option.help)
        rows.append([f"`{name}`", shown, bounds, _places(option.offered), meaning])
    for other, (name, offered) in ALIASES.items():
        keys = ", ".join(f"`{key}`" for key in STRUCTURED_OUTPUTS)
        meaning = f"Another name for `{name}`." if name else f"vLLM's object with one of {keys}."
        rows.append([f"`{other}`", "", "", _places(offered), meaning])
    return _in_page(old, _table(["Input", "Default", "Range", "Also in", "Meaning"], rows))


def engines_page(old: str) -> str:
    notes: dict[str, int] = {}

    def cell(support: Support | None) -> str:
        if support is None:
            return "no"
        words = "yes" if support.bounds == YES.bounds else "{:g} to {:g}".format(*support.bounds)
        words = "no alternatives" if support == CHOSEN_TOKENS_ONLY else words
        conditions = [f"Needs {support.needs}."] if support.needs else []
        conditions += [] if support.with_images else ["Not in a prompt with images."]
        return words + "".join(f" ({notes.setdefault(c, len(notes) + 1)})" for c in conditions)

    groups: dict[tuple[str, ...], list[str]] = {}
    for name in [name for name, option in OPTIONS.items() if not option.any_engine]:
        cells = tuple(cell(engine.supports.get(name)) for engine in ENGINES.values())
        groups.setdefault(cells, []).append(f"`{name}`")
    rows = [[", ".join(names), *cells] for cells, names in groups.items()]
    table = _table(["Input", *(f"`{name}`" for name in ENGINES)], rows)
    return _in_page(old, table + "\n" + "".join(f"{n}. {note}\n" for note, n in notes.items()))


FILES: dict[str, Callable[[str], str]] = {
    "cog_llm/request/keywords.py": keywords,
    "predict.py": signature,
    "docs/inputs.md": inputs_page,
    "docs/engines.md": engines_page,
}


def main() -> None:
    for name, write in FILES.items():
        old = (ROOT / name).read_text()
        new = write(old)
        if new != old:
            if "--check" in sys.argv:
                sys.exit(f"{name} is stale. Run `.venv/bin/python scripts/generate.py`.")
            (ROOT / name).write_text(new)


if __name__ == "__main__":
    main()
