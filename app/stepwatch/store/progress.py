"""How one run's attempts and ranks change with the reports in one transaction."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from stepwatch.contract.metrics import END_STATUSES
from stepwatch.data.writes import Finish, Report
from stepwatch.store.run_state import RunState
from stepwatch.store.statements import Row
from stepwatch.store.status import stall_after

_FEW = 32  # Up to here, a loop is cheaper than NumPy's calls.


class Progress:
    """Changes `run`, the run's locked row, and the rows of `state` in place."""

    def __init__(
        self, connection: sa.Connection, run: Row, state: RunState, now: float, ranks: Sequence[int]
    ) -> None:
        self._connection, self._run, self._state, self._now = connection, run, state, now
        self._rank_numbers = ranks

    def report(self, report: Report) -> None:
        attempt = self._attempt(report.attempt)
        rank = self._rank(attempt["attempt"], report.rank)
        for label in ("node", "stage"):
            if getattr(report, label) is not None:
                rank[label] = getattr(report, label)
        moved = bool(report.frames) and self._steps(report, attempt, rank)
        if report.phase is not None or report.heartbeat_step is not None or not report.frames:
            moved |= self._heartbeat(report, rank)
        newest = attempt["attempt"] == self._run["attempt"]
        if newest and report.phase is not None and attempt["status"] == "imported":  # It goes on after all.
            attempt |= {"status": None, "ended_at": None}
            self._run |= {"ended": None, "step_seen": self._now}
        if moved and newest:
            self._run |= {"step_seen": self._now, "stepping": True}

    def finish(self, finish: Finish) -> None:
        attempt = self._attempt(finish.attempt)
        if finish.rank is not None:
            rank = self._rank(attempt["attempt"], finish.rank)
            rank["status"] = _later_word(rank["status"], finish.status)
        if _later_word(attempt["status"], finish.status) != attempt["status"]:
            attempt |= {"status": finish.status, "error": None, "failed_rank": None}
        # The first rank to fail is the cause; the rest fail because it left.
        if finish.status == attempt["status"] and attempt["error"] is None:
            attempt["error"] = finish.error
            if finish.status == "failed" and (finish.error is not None or attempt["failed_rank"] is None):
                attempt["failed_rank"] = finish.rank
        _widen(attempt, "ended_at", finish.time, max)
        if attempt["attempt"] == self._run["attempt"]:
            self._run["ended"] = attempt["status"]

    def settle(self) -> None:
        run = self._run
        run["stall_after"] = stall_after(run["declared_stall_after"], run["stepping"], run["longest_pause"])

    def _steps(self, report: Report, attempt: Row, rank: Row) -> bool:
        """Whether the rank has moved on. A retry of its last batch, or more values for that step, has not."""
        first_step, last_step, _ = _extent([frame.step for frame in report.frames]) or (0, 0, 0)
        _widen(attempt, "first_step", first_step, min)
        _widen(attempt, "last_step", last_step, max)
        if times := _extent([frame.time for frame in report.frames]):
            first_time, last_time, pause = times
            if rank["last_time"] is not None:
                pause = max(pause, first_time - rank["last_time"])
            _widen(self._run, "longest_pause", pause, max)
            _widen(attempt, "first_time", first_time, min)
            _widen(attempt, "last_time", last_time, max)
            _widen(rank, "last_time", last_time, max)
        if last_step == rank["batch_step"]:
            return False
        _widen(rank, "step", last_step, max)
        rank |= {"batch_step": last_step, "step_seen": self._now}
        return True

    def _heartbeat(self, report: Report, rank: Row) -> bool:
        """Whether it shows steps that were done but not logged, as in a job that logs rarely."""
        before, step = rank["heartbeat_step"], report.heartbeat_step
        rank |= {"heartbeat_step": step, "phase": report.phase, "phase_age": report.phase_age}
        rank["heartbeat_seen"] = self._now
        return before is not None and step is not None and step > max(before, (rank["step"] or 0) + 1)

    def _attempt(self, number: int | None) -> Row:
        run = self._run
        number = (run["attempt"] or 0) if number is None else number
        if run["attempt"] is None or number > run["attempt"]:
            run |= {"attempt": number, "ended": None, "stepping": False, "step_seen": self._now}
        return self._state.attempt(self._connection, number, self._rank_numbers, self._now)

    def _rank(self, attempt: int, number: int) -> Row:
        rank = self._state.rank(attempt, number)
        rank["last_seen"] = self._now
        return rank


def _extent(columns: list[NDArray[Any]]) -> tuple[Any, Any, Any] | None:
    """The least and greatest of the known numbers, and the widest gap between neighbours."""
    if len(columns) == 1 and len(columns[0]) <= _FEW:
        known = sorted(number for number in columns[0].tolist() if not math.isnan(number))
        return (known[0], known[-1], max(map(operator.sub, known[1:], known), default=0)) if known else None
    numbers = np.sort(np.concatenate(columns))
    numbers = numbers[~np.isnan(numbers)]
    return (
        (numbers[0].item(), numbers[-1].item(), np.diff(numbers).max(initial=0).item())
        if len(numbers)
        else None
    )


def _widen(row: Row, column: str, value: float | None, choose: Any) -> None:
    if value is not None:
        row[column] = value if row[column] is None else choose(row[column], value)


def _later_word(stored: str | None, said: str) -> str:
    return said if stored is None else max(stored, said, key=END_STATUSES.index)
