"""The server's Prometheus metrics."""

import contextlib
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from ..errors import EngineStopped
from ..llm import LLM
from ..request.results import ReplicaStatus

_SECONDS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.25, 2.5, 5, 10, 20, 40, 80)


class _Seconds:
    """A histogram without the library's locks and loops, since every chunk is counted."""

    def __init__(self, name: str, meaning: str) -> None:
        self._name = f"cog_llm_{name}"
        self._meaning = meaning
        self._counts = [0] * (len(_SECONDS) + 1)
        self._sum = 0.0

    def observe(self, seconds: float, count: int = 1) -> None:
        """`count` events took this long together."""
        self._counts[bisect_left(_SECONDS, seconds / count)] += count
        self._sum += seconds

    def family(self) -> Metric:
        bounds = [*(str(float(bound)) for bound in _SECONDS), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        return HistogramMetricFamily(self._name, self._meaning, buckets, self._sum)


class Metrics(Collector):
    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"cog_llm_{name}", meaning, labels, registry=registry)

        requests = counter("http_requests", "HTTP requests.", "route", "status")
        endings = counter("generations", "Replies, by how they ended.", "finish_reason")
        self._requests = cache(requests.labels)
        self._endings = cache(endings.labels)
        self._tokens_in = counter("prompt_tokens", "Tokens of the prompts of ended replies.")
        self._tokens_out = 0
        self._began = time.time()
        self._first = _Seconds("time_to_first_token_seconds", "From request to first token.")
        self._gaps = _Seconds("inter_token_seconds", "From one token to the next.")
        registry.register(self)

    def count_request(self, route: str, status: int) -> None:
        self._requests(route, status).inc()

    def count_ending(self, reason: str, prompt_tokens: int) -> None:
        self._endings(reason).inc()
        self._tokens_in.inc(prompt_tokens)

    def count_tokens(self, count: int, seconds: float, are_first: bool) -> None:
        self._tokens_out += count
        if are_first:
            self._first.observe(seconds)
        else:
            self._gaps.observe(seconds, count)

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily("cog_llm_generated_tokens", "Tokens generated.", self._tokens_out)
        yield from (self._first.family(), self._gaps.family())
        for name in ("generated_tokens", "time_to_first_token_seconds", "inter_token_seconds"):
            # As the library gives for its own counters.
            yield GaugeMetricFamily(f"cog_llm_{name}_created", "When counting began.", self._began)
        yield GaugeMetricFamily("cog_llm_healthy", "1 while it can serve.", self._llm.healthy)
        with contextlib.suppress(EngineStopped):
            status = self._llm.status
            yield GaugeMetricFamily("cog_llm_running", "Requests in the engine.", status.running)
            yield GaugeMetricFamily("cog_llm_queued", "Requests waiting.", status.queued)
            yield CounterMetricFamily("cog_llm_engine_restarts", "Restarts.", status.restarts)
            yield from _by_replica(status.replicas)

    def render(self) -> bytes:
        return generate_latest(self._registry)


def _by_replica(replicas: Sequence[ReplicaStatus]) -> list[Metric]:
    label = ["replica"]
    ready = GaugeMetricFamily("cog_llm_replica_ready", "1 while it takes requests.", labels=label)
    running = GaugeMetricFamily("cog_llm_replica_running", "Its requests.", labels=label)
    restarts = CounterMetricFamily("cog_llm_replica_restarts", "Its restarts.", labels=label)
    for index, replica in enumerate(replicas):
        ready.add_metric([str(index)], replica.state == "ready")
        running.add_metric([str(index)], replica.running)
        restarts.add_metric([str(index)], replica.restarts)
    return [ready, running, restarts]
