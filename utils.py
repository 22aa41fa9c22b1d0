"""cog-triton's names for matching stops and fetching weights."""

from pathlib import Path

from cog_llm.config import load_settings
from cog_llm.text.stops import StopMatcher
from cog_llm.weights.cache import Cache
from cog_llm.weights.cache.disk import link_into
from cog_llm.weights.sources import open_source


class StreamingTokenStopSequenceHandler:
    """Call it with each piece of text. It returns what is safe to show, or None."""

    def __init__(self, stop_sequences: list[str] | None = None) -> None:
        self.stop_sequences = stop_sequences or []
        self._matcher = StopMatcher(self.stop_sequences)

    @property
    def stop_sequence_fulfilled(self) -> bool:
        return self._matcher.matched is not None

    def process(self, token: str) -> str | None:
        return self._matcher.feed(token) or None

    def __call__(self, token: str) -> str | None:
        return self.process(token) if self.stop_sequences else token

    def finalize(self) -> str | None:
        return self._matcher.flush() or None


def maybe_download_tarball_with_pget(url: str, dest: str) -> str:
    """Make the tarball's files appear in `dest`. It is downloaded only once."""
    cache = Cache(load_settings().cache_root)
    link_into(open_source(str(url), None, cache).whole(), Path(dest), cache.root)
    cache.commit()
    return dest
