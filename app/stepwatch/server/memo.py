"""Shares what was worked out for a run among its viewers."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from stepwatch.store import RunView

T = TypeVar("T")

MAX_ENTRIES = 128
LIVE_SECONDS = 1  # Figures of a live run also depend on the clock.
RELAXED_COST_FACTOR = 20
RELAXED_MOST_SECONDS = 2.5


@dataclass
class _Entry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    version: int = -1
    status: str = ""
    as_of: float = 0
    cost: float = 0
    result: Any = None

    def serves(self, view: RunView, fresh: bool) -> bool:
        age = view.now - self.as_of
        if self.status != view.status:
            return False
        if self.version >= view.version and (
            view.status not in ("running", "stalled", "lost") or age < LIVE_SECONDS
        ):
            return True
        return not fresh and age < min(RELAXED_MOST_SECONDS, RELAXED_COST_FACTOR * self.cost)


class Memo:
    """Only a cache: an entry is checked against the run's version in the database before it is used."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, view: RunView, key: Hashable, compute: Callable[[], T], fresh: bool = True) -> T:
        """Unless `fresh`, a costly result may be a moment old. Callers of one key take turns."""
        full_key = view.key, view.created_at, key
        with self._lock:
            entry = self._entries.setdefault(full_key, _Entry())
            self._entries.move_to_end(full_key)
            if len(self._entries) > MAX_ENTRIES:
                self._entries.popitem(last=False)
        with entry.lock:
            if not entry.serves(view, fresh):
                started = time.perf_counter()
                entry.result = compute()
                entry.version, entry.status, entry.as_of = view.version, view.status, view.now
                entry.cost = time.perf_counter() - started
            return entry.result
