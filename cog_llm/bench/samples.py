"""One request as it was timed."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise


@dataclass(slots=True)
class Sample:
    """The times and sizes of one request's chunks, or its error."""

    started: float = field(default_factory=time.perf_counter)
    ended: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    # Of each chunk: its tokens where the protocol tells, and otherwise its characters.
    sizes: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    tokens_in: int | None = None
    tokens_out: int | None = None
    error: str | None = None

    def add(self, size: int) -> None:
        """Record a chunk that has just arrived, unless it is empty."""
        if size > 0:
            self.arrivals.append(time.perf_counter())
            self.sizes.append(size)

    def add_text(self, text: str) -> None:
        self.texts.append(text)
        self.add(len(text))

    def tokens_by_chunk(self) -> list[int]:
        """Estimate each chunk's tokens: one each, and those left over go to the long chunks."""
        spare = (self.tokens_out or 0) - len(self.sizes)
        if sum(self.sizes) == self.tokens_out:
            return self.sizes
        if spare <= 0:
            return [1] * len(self.sizes)
        usual = sum(self.sizes) / (spare + len(self.sizes))
        excess = [max(size - usual, 0) for size in self.sizes]
        weights = excess if any(excess) else [1.0] * len(excess)
        total = sum(weights)
        marks = [round(spare * mark / total) for mark in accumulate(weights, initial=0)]
        return [1 + after - before for before, after in pairwise(marks)]

    def inter_token_times(self) -> Iterator[float]:
        """Yield the time that each token took. The wait for a chunk is shared among its tokens."""
        counts = self.tokens_by_chunk()[1:]
        for (before, after), count in zip(pairwise(self.arrivals), counts, strict=True):
            yield from [(after - before) / count] * count
