"""The plot of a run: throughput and both latencies against the load."""

import importlib.util
import io
from collections.abc import Sequence
from pathlib import Path

from ..errors import InvalidArgument, MissingExtra
from .report import PERCENTILES, TIMES, Object

_FORMATS = ("png", "svg", "pdf")


def plot_format(path: Path) -> str:
    """Return the image format that a file's name asks for, if it can be drawn here."""
    name = path.suffix.lower().removeprefix(".")
    if name not in _FORMATS:
        raise InvalidArgument(f"--plot takes a name that ends in {', '.join(_FORMATS)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise MissingExtra(
            "--plot needs the plot extra. Install cog-llm[plot]; in its source folder, that is "
            "`pip install '.[plot]'`."
        )
    return name


def draw(results: Sequence[Object], title: str, image_format: str) -> bytes:
    """Return the image of the levels' results."""
    from matplotlib.figure import Figure

    key = "rate" if results[0]["rate"] else "concurrency"
    results = sorted(results, key=lambda result: result[key])
    loads = [result[key] for result in results]
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(1, 1 + len(TIMES))
    speed, *latencies = panels
    speed.plot(loads, [result["tokens_per_second"] for result in results], marker="o")
    speed.set_title("Tokens/s")
    for result in results:
        if result["errors"]:
            point = result[key], result["tokens_per_second"]
            speed.annotate(f"{result['errors']} failed", point, color="red")
    for panel, (name, label) in zip(latencies, TIMES.items(), strict=True):
        for cut in (f"p{n}" for n in PERCENTILES):
            values = [result[name][cut] if result[name] else float("nan") for result in results]
            panel.plot(loads, values, marker="o", label=cut)
        panel.set_title(label)
        panel.legend()
    for panel in panels:
        panel.set_xscale("log")
        panel.set_xticks(loads, [f"{load:g}" for load in loads])
        panel.minorticks_off()
        panel.set_xlabel("Requests a second" if key == "rate" else "Streams")
        panel.set_ylim(bottom=0)
        panel.grid(alpha=0.3)
    image = io.BytesIO()
    figure.savefig(image, format=image_format, dpi=100)
    return image.getvalue()
