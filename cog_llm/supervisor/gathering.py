"""How many tokens an engine may put in one chunk, from the pace of recent replies.

We gather tokens for `stream_interval` anyway, and a chunk costs the engine's server more than its
tokens do. It can only be told a number of them, which for a slow model must stay 1.
"""

_MAX_TOKENS = 32
# As on the CPU engine, the interval stretches under many streams.
_STREAMS_AN_INTERVAL = 16
MAX_INTERVALS = 5
_SAMPLE_TOKENS = 8
_WEIGHT = 0.2


class Pace:
    """A moving average of the time from one token of a stream to its next."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._seconds = 0.0  # from one token of a stream to the next
        self._streams = 1.0  # the most that ran while it was measured

    def note(self, seconds: float, tokens: int, streams: int) -> None:
        """Record a reply that made `tokens` in `seconds`, with at most `streams` running."""
        if tokens >= _SAMPLE_TOKENS:
            weight = _WEIGHT if self._seconds else 1
            self._seconds += (seconds / tokens - self._seconds) * weight
            self._streams += (streams - self._streams) * weight

    def tokens_per_chunk(self, streams: int) -> int:
        """Return how many tokens a stream makes in one interval while `streams` run."""
        if self._seconds <= 0:
            return 1
        crowd = max(streams, self._streams)  # the first of a burst do not see the rest yet
        stretch = min(max(crowd / _STREAMS_AN_INTERVAL, 1), MAX_INTERVALS)
        # More streams than were measured may each be that much slower.
        seconds = self._seconds * max(streams / self._streams, 1)
        return max(min(int(self._interval * stretch / seconds), _MAX_TOKENS), 1)
