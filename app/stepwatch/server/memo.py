"""Shares what was worked out for a run among its viewers."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from stepwatch.analytics.view import DEFAULT_WINDOW
from stepwatch.contract.metrics import LIVE_STATUSES
from stepwatch.store import RunView

T = TypeVar("T")

MAX_ENTRIES = 128
LIVE_SECONDS = 1  # Figures of a live run also depend on the clock.
COSTLY_SECONDS = 0.02
LONGEST_WAIT_FOR_TURN = 3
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
        self._turn_if_fresh, self._turn_otherwise = threading.RLock(), threading.RLock()

    def get(
        self,
        view: RunView,
        key: Hashable,
        compute: Callable[[], T],
        fresh: bool = True,
        background: bool = False,
    ) -> T:
        """Unless `fresh`, a costly result may be a moment old. Callers of one key take turns.

        A caller that wants a fresh result does not queue behind those that poll, or behind `background` work.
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
                with _taking(
                    self._turn_if_fresh if fresh and not background else self._turn_otherwise, entry.costly
                ):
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


@contextmanager
def _taking(turn: "threading.RLock", costly: bool) -> Iterator[None]:
    """Costly results take tens of megabytes each and gain nothing from threads, so they go one by one.

    The wait is bounded, since one result may need another.
    """
    mine = costly and turn.acquire(timeout=LONGEST_WAIT_FOR_TURN)
    try:
        yield
    finally:
        if mine:
            turn.release()
