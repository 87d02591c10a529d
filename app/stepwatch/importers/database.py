"""Imports straight into a database, through the same checks as the server's."""

import math
import shlex
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from stepwatch.analytics import assess
from stepwatch.contract.errors import Busy, NoSuchRun, RunDeleted
from stepwatch.data.writes import Write
from stepwatch.importers.sinks import Stored
from stepwatch.intake.batches import parse_heartbeat, parse_metrics
from stepwatch.intake.gpu import parse_gpu
from stepwatch.intake.notices import parse_event, parse_finish
from stepwatch.intake.settings import merge_settings, parse_settings
from stepwatch.store import Store

_PARSERS: dict[str, Callable[[Any, float], Sequence[Write]]] = {
    "/metrics": parse_metrics,
    "/gpu": lambda body, now: [parse_gpu(body, now)],
    "/heartbeat": lambda body, _: [parse_heartbeat(body)],
    "/events": lambda body, now: [parse_event(body, now)],
    "/finish": lambda body, now: [parse_finish(body, now)],
}
_BUSY_SECONDS = 120


class DatabaseSink:
    def __init__(self, store: Store, location: str) -> None:
        self._store = store
        self._shown = (
            "<the same URL>" if "://" in location else shlex.quote(location)
        )  # It may hold a password.

    def send(self, run_id: str, route: str, body: Any) -> None:
        if not route:
            given = parse_settings(body)
            return self._store.put_run(run_id, lambda stored: merge_settings(stored, given))
        writes, deadline = _PARSERS[route](body, time.time()), time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                self._store.write(run_id, writes).result()
                break
            except Busy:
                if time.monotonic() > deadline:
                    raise
                if not self._store.upkeep():  # A server on the same database has the job.
                    time.sleep(0.2)
        if self._store.upkeep_wanted.is_set():
            self._store.upkeep_wanted.clear()
            self._store.upkeep()
        return None

    def find(self, run_id: str, step: int) -> Stored | None:
        try:
            with self._store.read(run_id) as view:
                newest = max((attempt.attempt for attempt in view.attempts), default=0)
                if "loss" not in view.metrics:
                    return Stored(newest, False, [])
                found = view.everything.points("loss", step, step)
        except (NoSuchRun, RunDeleted):
            return None
        times = [None if math.isnan(each) else each for each in found.time.tolist()]
        return Stored(
            newest, True, list(zip(found.attempt.tolist(), times, found.value.tolist(), strict=True))
        )

    def report(self, run_id: str) -> dict[str, Any]:
        self._store.compact()
        with self._store.read(run_id) as view:
            analytics, diagnosis = assess(view)
            heading = {"id": run_id, "name": view.settings.get("name")}
        return heading | msgspec.to_builtins(diagnosis) | msgspec.to_builtins(analytics)

    def address(self, run_id: str) -> str:
        return f"/runs/{run_id}, after `stepwatch serve --db {self._shown}`"
