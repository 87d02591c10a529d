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
from stepwatch.store import schema
from stepwatch.store.statements import in_chunks, plain_rows, upsert
from stepwatch.store.status import stall_after

Row = dict[str, Any]

_FEW = 32  # Up to here, a loop is cheaper than NumPy's calls.

_ATTEMPT = sa.select(schema.attempts).where(
    schema.attempts.c.run_key == sa.bindparam("run_key"), schema.attempts.c.attempt == sa.bindparam("attempt")
)
_RANK_COLUMNS = schema.ranks.c.keys()
_RANKS = sa.select(schema.ranks).where(
    schema.ranks.c.run_key == sa.bindparam("run_key"),
    schema.ranks.c.attempt == sa.bindparam("attempt"),
    schema.ranks.c.rank.in_(sa.bindparam("ranks", expanding=True)),
)


class Progress:
    """Changes `run`, the run's locked row, in place. `save` writes the attempts and ranks."""

    def __init__(self, connection: sa.Connection, run: Row, now: float, ranks: Sequence[int]) -> None:
        self._connection, self._run, self._now = connection, run, now
        self._rank_numbers = ranks
        self._attempts: dict[int, Row] = {}
        self._stored_ranks: dict[tuple[int, int], Row] = {}
        self._ranks: dict[tuple[int, int], Row] = {}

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

    def save(self) -> None:
        run = self._run
        run["stall_after"] = stall_after(run["declared_stall_after"], run["stepping"], run["longest_pause"])
        upsert(self._connection, schema.attempts, list(self._attempts.values()))
        upsert(self._connection, schema.ranks, list(self._ranks.values()))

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
        if number not in self._attempts:
            key = {"run_key": run["key"], "attempt": number}
            stored = self._connection.execute(_ATTEMPT, key).first()
            blank = dict.fromkeys(schema.attempts.c.keys()) | key | {"first_seen": self._now}
            self._attempts[number] = blank if stored is None else stored._asdict()
            for part in in_chunks(self._rank_numbers):
                for values in plain_rows(self._connection, _RANKS, key | {"ranks": part}):
                    row = dict(zip(_RANK_COLUMNS, values, strict=True))
                    self._stored_ranks[number, row["rank"]] = row
        return self._attempts[number]

    def _rank(self, attempt: int, number: int) -> Row:
        if (attempt, number) not in self._ranks:
            self._ranks[attempt, number] = self._stored_ranks.get((attempt, number)) or {
                **dict.fromkeys(_RANK_COLUMNS),
                **{"run_key": self._run["key"], "attempt": attempt, "rank": number},
            }
        self._ranks[attempt, number]["last_seen"] = self._now
        return self._ranks[attempt, number]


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
