"""Decoded inbox rows and overviews, so that each poll fetches only what is new. Neither ever changes."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

CACHE_BYTES = 32 * 2**20
ARRAY_BYTES = 200  # What an array costs besides its numbers.


class Cache:
    """Keeps what was used most recently, up to a number of bytes."""

    def __init__(self, most_bytes: int = CACHE_BYTES) -> None:
        self._room = most_bytes
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: Hashable, value: Any, size: int) -> None:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = value, size
                self._room -= size
            while self._room < 0:
                self._room += self._entries.popitem(last=False)[1][1]
