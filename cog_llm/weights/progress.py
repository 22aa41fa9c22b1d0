"""Progress as plain log lines, which unlike a bar stay readable in Replicate's logs."""

import io
from typing import Any

from tqdm import tqdm

from ..system.log import logger

_WORTH_SHOWING = 5_000_000


class ByteProgress(tqdm):  # type: ignore[type-arg]
    """Counts bytes. It takes tqdm's arguments, so that the Hub client can use it too."""

    _shown = -1.0

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)
        layout = "{desc}: {n_fmt}B"
        if options.get("total"):
            layout += " of {total_fmt}B ({percentage:.0f}%)"
        options.update(file=io.StringIO(), disable=False, mininterval=2, miniters=1)
        options.update(unit_scale=True, bar_format=layout)
        super().__init__(*args, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if max(self.total or 0, self.n) >= _WORTH_SHOWING and msg is None and self.n != self._shown:
            self._shown = self.n
            logger.info("%s", self)
