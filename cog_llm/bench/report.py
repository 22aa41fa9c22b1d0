"""The figures of a run, as JSON and as a table."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from .load import Level
from .samples import Sample

Object = dict[str, Any]

FORMAT = 1
MARK = "cog-llm bench"
PERCENTILES = (50, 95, 99)
TIMES = {"time_to_first_token_ms": "First token, ms", "inter_token_ms": "Between tokens, ms"}

_KINDS_OF_ERROR = 10
_ROW = "{:>11}  {:>8}  {:>6}  {:>9}  {:>9}  {:>24}  {:>24}"
_PERCENTILE_NAMES = "".join(f"p{n}".rjust(8) for n in PERCENTILES)
_HEADINGS = ("Load", "Requests", "Errors", "in / out", "Tokens/s")
HEADER = "\n".join(
    [
        _ROW.format("", "", "", "Tokens", "", *TIMES.values()),
        _ROW.format(*_HEADINGS, _PERCENTILE_NAMES, _PERCENTILE_NAMES),
    ]
)


def percentiles(seconds: Iterable[float]) -> dict[str, float] | None:
    """Return the percentiles and the maximum in milliseconds, or None for no values."""
    values = [1000 * value for value in seconds]
    if not values:
        return None
    if len(values) == 1:  # `quantiles` needs two
        values.append(values[0])
    cuts = statistics.quantiles(values, n=100, method="inclusive")
    return {f"p{n}": round(cuts[n - 1], 3) for n in PERCENTILES} | {"max": round(max(values), 3)}


def summarise(level: Level, samples: Sequence[Sample]) -> Object:
    """Return a level's figures. Failed requests take time, but add no tokens or latencies."""
    good = [sample for sample in samples if not sample.error]
    seconds = max(s.ended for s in samples) - min(s.started for s in samples)
    errors = Counter(sample.error for sample in samples if sample.error)
    return {
        "concurrency": level.concurrency,
        "rate": level.rate,
        "requests": len(samples),
        "errors": errors.total(),
        "seconds": round(seconds, 4),
        "mean_input_tokens": _mean(sample.tokens_in for sample in good),
        "mean_output_tokens": _mean(sample.tokens_out for sample in good),
        "tokens_per_second": round(sum(s.tokens_out or 0 for s in good) / seconds, 2),
        "requests_per_second": round(len(good) / seconds, 3),
        "time_to_first_token_ms": percentiles(
            s.arrivals[0] - s.started for s in good if s.arrivals
        ),
        "inter_token_ms": percentiles(time for s in good for time in s.inter_token_times()),
        "error_messages": dict(errors.most_common(_KINDS_OF_ERROR)),
    }


def _mean(counts: Iterable[int | None]) -> float | None:
    known = [count for count in counts if count is not None]
    return round(statistics.fmean(known), 1) if known else None


def table_row(result: Object) -> str:
    streams = result["concurrency"]
    if not streams:
        load = f"{result['rate']:g}/s"
    else:
        load = "1 stream" if streams == 1 else f"{streams} streams"
    means = [result["mean_input_tokens"], result["mean_output_tokens"]]
    return _ROW.format(
        load,
        result["requests"],
        result["errors"],
        " / ".join("?" if mean is None else f"{mean:.0f}" for mean in means),
        f"{result['tokens_per_second']:.1f}",
        *(_percentile_cells(result[key]) for key in TIMES),
    )


def _percentile_cells(times: dict[str, float] | None) -> str:
    if not times:
        return "-"
    return "".join(format(times[f"p{n}"], "8.1f") for n in PERCENTILES)
