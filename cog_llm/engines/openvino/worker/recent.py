"""A set of hashes that forgets the least recently added."""

from collections import OrderedDict
from collections.abc import Iterable


class RecentHashes(OrderedDict[int, None]):
    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def add(self, hashes: Iterable[int]) -> None:
        for key in hashes:
            self[key] = None
            self.move_to_end(key)
        while len(self) > self._capacity:
            self.popitem(last=False)
