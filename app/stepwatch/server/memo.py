"""Shares what was worked out for a run among its viewers."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from stepwatch.analytics.view import DEFAULT_WINDOW
from stepwatch.contract.metrics import LIVE_STATUSES
from stepwatch.server.turns import Turns
from stepwatch.store import RunView

T = TypeVar("T")

MAX_ENTRIES = 128
LIVE_SECONDS = 1  # Figures of a live run also depend on the clock.
COSTLY_SECONDS = 0.02
RELAXED_COST_FACTOR = 20
RELAXED_MOST_SECONDS = 5


def analytics_key(window: int = DEFAULT_WINDOW, at_step: int | None = None) -> Hashable:
    return "analytics", window, at_step


@dataclass(frozen=True)
class _Result:
    value: Any
    version: int
    status: str
    as_of: float
    shared_for: float  # Seconds for which it serves a caller that does not ask for a fresh one.

    def serves(self, view: RunView, patience: float) -> bool:
        """With a `patience` of 0 only if it is current."""
        age = view.now - self.as_of
        current = self.version >= view.version and (view.status not in LIVE_STATUSES or age < LIVE_SECONDS)
        recent = abs(age) < patience * self.shared_for
        return self.status == view.status and (current or recent)


@dataclass
class _Entry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    result: _Result | None = None
    costly: bool = False


class Memo:
    """Only a cache: an entry is checked against the run's version in the database before it is used."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._lock = threading.Lock()
        self._turns = Turns()

    def get(
        self,
        view: RunView,
        key: Hashable,
        compute: Callable[[], T],
        fresh: bool = True,
        background: bool = False,
    ) -> T:
        """Unless `fresh`, a costly result may be a moment old. Callers of one key take turns.

        A caller that wants a fresh result goes before those that poll, and before `background` work.
        """
        full_key = view.key, view.created_at, key
        with self._lock:
            entry = self._entries.setdefault(full_key, _Entry())
            self._entries.move_to_end(full_key)
            if len(self._entries) > MAX_ENTRIES:
                self._entries.popitem(last=False)
        patience = 0 if fresh else 1
        # Rather than wait for whoever is working out the next result, take the last one a little longer.
        if (result := entry.result) and result.serves(
            view, 1.5 * patience if entry.lock.locked() else patience
        ):
            return result.value
        with entry.lock:
            if entry.result is None or not entry.result.serves(view, patience):
                started = time.perf_counter()
                turn = self._turns.urgent() if fresh and not background else self._turns.in_spare_time(view)
                with turn if entry.costly else nullcontext():
                    cpu = time.thread_time()
                    value = compute()
                    entry.costly = time.thread_time() - cpu > COSTLY_SECONDS
                shared_for = min(RELAXED_MOST_SECONDS, RELAXED_COST_FACTOR * (time.perf_counter() - started))
                entry.result = _Result(value, view.version, view.status, view.now, shared_for)
            return entry.result.value

    def prolong(self, view: RunView, key: Hashable, seconds: float) -> None:
        """For a result that will be replaced within this time, so that no viewer need work it out."""
        entry = self._entries.get((view.key, view.created_at, key))
        if entry and (result := entry.result):
            entry.result = replace(result, shared_for=max(seconds, result.shared_for))
