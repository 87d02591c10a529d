"""Decoded inbox rows and summaries of tiles, so that each poll reads only what is new."""

import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

CACHE_BYTES = 64 * 2**20
IDLE_SECONDS = 60
ARRAY_BYTES = 200  # What an array costs besides its numbers.


class Cache:
    """Keeps what was used most recently, up to a number of bytes."""

    def __init__(self, most_bytes: int = CACHE_BYTES) -> None:
        self._most_bytes = self._room = most_bytes
        self._entries: OrderedDict[Hashable, list[Any]] = OrderedDict()  # Value, size and last use.
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            entry[2] = time.monotonic()
            return entry[0]

    def put(self, key: Hashable, value: Any, size: int) -> None:
        """Replaces any value of this key. One that would push out most of the others is not kept."""
        with self._lock:
            self._room += self._entries.pop(key, (None, 0))[1]
            if size <= self._most_bytes // 2:
                self._entries[key] = [value, size, time.monotonic()]
                self._room -= size
            while self._room < 0:
                self._room += self._entries.popitem(last=False)[1][1]

    def drop_idle(self) -> None:
        with self._lock:
            while self._entries and time.monotonic() - next(iter(self._entries.values()))[2] > IDLE_SECONDS:
                self._room += self._entries.popitem(last=False)[1][1]
