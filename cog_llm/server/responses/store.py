"""Keeps the latest responses in memory, for `previous_response_id` and references to items.

They are kept as JSON, so their size is known and the garbage collector has nothing to walk. Each
holds only its own turn. Going on from one counts as a later use of those before it, so that a
conversation expires from its end, and what is left of it can still be used.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ...errors import ResponseNotFound, brief

STORE_BYTES = 128 << 20
_BOOKKEEPING_BYTES = 512  # for a response or an item, beside its JSON


@dataclass(frozen=True, slots=True)
class StoredResponse:
    id: str
    previous: str | None
    response: bytes
    input: bytes  # a list of items, with references resolved
    output: Mapping[str, bytes]  # items, by their ids

    @property
    def size(self) -> int:
        parts = (self.response, self.input, *self.output.values())
        return sum(len(part) + _BOOKKEEPING_BYTES for part in parts)


class ResponseStore:
    def __init__(self) -> None:
        self.size = 0
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()  # the stalest first
        self._owners: dict[str, StoredResponse] = {}  # by the id of an item

    def add(self, stored: StoredResponse) -> None:
        if stored.size > STORE_BYTES:
            return
        self._responses[stored.id] = stored
        self._owners |= dict.fromkeys(stored.output, stored)
        self.size += stored.size
        self._use(stored)
        while self.size > STORE_BYTES:
            self.remove(next(iter(self._responses)))

    def remove(self, response_id: str) -> None:
        stored = self.get(response_id)
        del self._responses[response_id]
        for item_id in stored.output:
            del self._owners[item_id]
        self.size -= stored.size

    def get(self, response_id: str, param: str | None = None) -> StoredResponse:
        stored = self._responses.get(response_id)
        if stored is None:
            raise not_stored("response", response_id, param)
        return stored

    def conversation(self, response_id: str) -> list[StoredResponse]:
        """Return the responses up to this one, from the first."""
        found = self._use(self.get(response_id, "previous_response_id"))
        lost = found[-1].previous
        if lost:
            raise not_stored("earlier response", lost, "previous_response_id")
        return found[::-1]

    def item(self, item_id: str) -> bytes | None:
        stored = self._owners.get(item_id)
        if stored is None:
            return None
        self._responses.move_to_end(stored.id)
        return stored.output[item_id]

    def _use(self, stored: StoredResponse) -> list[StoredResponse]:
        """Mark a response and those before it as recently used, and return them."""
        found = list(self._back_from(stored))
        for each in found:
            self._responses.move_to_end(each.id)
        return found

    def _back_from(self, stored: StoredResponse | None) -> Iterator[StoredResponse]:
        while stored:
            yield stored
            stored = self._responses.get(stored.previous or "")


def not_stored(what: str, given: str, param: str | None) -> ResponseNotFound:
    return ResponseNotFound(
        f"This server does not have the {what} {brief(given)}. It keeps only its latest responses, "
        "until it restarts, and none with `store: false`. Send the whole conversation as input.",
        param,
    )
