"""Each rank's timings as matrices of steps by rank. Work time is step time less the waits for other ranks."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stepwatch.analytics.stats import Groups, durations, row_minima
from stepwatch.analytics.view import RunView, shared
from stepwatch.contract.limits import MAX_STEP
from stepwatch.contract.metrics import WAIT_METRICS
from stepwatch.data.buckets import RankBuckets
from stepwatch.data.lazy import cached_property
from stepwatch.data.table import Floats, Ints, group_starts

WORK_PHASES = ("data_time", "forward_time", "backward_time", "update_time")


def timing_source(view: RunView) -> str | None:
    """The metric whose ranks and steps have a work time."""
    if view.has("step_time"):
        return "step_time"
    # Phases alone are work only if the wait was measured, and so left out of them.
    complete = view.has("forward_time") and view.has("backward_time") and view.has("gradient_sync_time")
    return "backward_time" if complete else None


def total_wait(view: RunView, of: Callable[[str], Floats], like: Floats) -> Floats:
    """A wait that a rank never reports is none; one that it usually reports is unknown where missing."""
    total = np.zeros_like(like)
    for metric in filter(view.has, WAIT_METRICS):
        seconds = of(metric)
        missing = np.isnan(seconds)
        if missing.any():
            never = missing.all(axis=0) if seconds.ndim > 1 else missing
            # Every rank takes part in gradient sync, so a rank that alone omits it would look slow.
            excused = never.all() if metric == "gradient_sync_time" else never
            seconds = np.where(missing & excused, 0, seconds)
        total += seconds
    return total


def work_time(view: RunView, of: Callable[[str], Floats]) -> Floats:
    if view.has("step_time"):
        step = of("step_time")
        return np.maximum(step - total_wait(view, of, step), 0)
    return np.sum([of(phase) for phase in WORK_PHASES if view.has(phase)], axis=0)


@dataclass(frozen=True)
class Cells:
    """One metric in rows (steps, or buckets of steps) and ranks. NaN where nothing was logged."""

    mean: Floats
    min: Floats
    max: Floats
    count: Floats


class Grid:
    """Timings from one step to another: step for step at level 0, else in buckets. Reads when first asked."""

    def __init__(self, view: RunView, first_step: int, last_step: int, level: int = 0) -> None:
        self.view, self.level = view, level
        self.first_step, self.last_step = max(first_step, 0), min(last_step, view.last_step)
        self._cells: dict[str, Cells] = {}
        source = timing_source(view) or ""
        rows = self._source = self._read(source)
        starts = group_starts(rows.first_step, rows.attempt)
        self.attempt: Ints = rows.attempt[starts]
        self.bucket: Ints = rows.first_step[starts]
        self.ranks: Ints = Groups.of(rows.rank).keys
        self._cells[source] = self._arrange(rows)

    def __len__(self) -> int:
        return len(self.bucket)

    def _read(self, metric: str) -> RankBuckets:
        view = self.view
        if not view.has(metric) or self.first_step > self.last_step:
            return RankBuckets.empty()
        if self.level:
            return view.reader.kept.rank_buckets(metric, self.level, self.first_step, self.last_step)
        points = view.points(metric, self.first_step, self.last_step)
        ones = np.broadcast_to(np.int64(1), len(points))
        return RankBuckets(points.attempt, points.step, points.rank, ones, ones, *[points.value] * 3)

    def _arrange(self, rows: RankBuckets) -> Cells:
        shape, source = (len(self), len(self.ranks)), self._source
        full = len(rows) == len(source) == shape[0] * shape[1]
        if (
            full
            and np.array_equal(rows.rank, source.rank)
            and np.array_equal(rows.first_step, source.first_step)
        ):
            means = durations(rows.mean).reshape(shape)
            lows, highs = (
                durations(ends).reshape(shape) if self.level else means for ends in (rows.min, rows.max)
            )
            return Cells(means, lows, highs, rows.finite.reshape(shape).astype(float))
        cells = np.full((4, *shape), np.nan)
        if len(rows) and cells.size:
            starts = group_starts(rows.first_step, rows.attempt)
            known = {
                key: row
                for row, key in enumerate(zip(self.bucket.tolist(), self.attempt.tolist(), strict=True))
            }
            keys = zip(rows.first_step[starts].tolist(), rows.attempt[starts].tolist(), strict=True)
            row = np.repeat([known.get(key, -1) for key in keys], np.diff(starts, append=len(rows)))
            column = np.minimum(np.searchsorted(self.ranks, rows.rank), shape[1] - 1)
            fits = (row >= 0) & (self.ranks[column] == rows.rank)
            for matrix, values in zip(
                cells, (*map(durations, (rows.mean, rows.min, rows.max)), rows.finite), strict=True
            ):
                matrix[row[fits], column[fits]] = values[fits]
        return Cells(*cells)

    def cells(self, metric: str) -> Cells:
        if metric not in self._cells:
            self._cells[metric] = self._arrange(self._read(metric))
        return self._cells[metric]

    def of(self, metric: str) -> Floats:
        return self.cells(metric).mean

    @cached_property
    def count(self) -> Floats:
        return self.cells(timing_source(self.view) or "").count

    @cached_property
    def work(self) -> Floats:
        return work_time(self.view, self.of) if len(self) else self.count

    @cached_property
    def wait(self) -> Floats:
        return total_wait(self.view, self.of, self.work)

    @cached_property
    def step_time(self) -> Floats:
        return self.of("step_time") if self.view.has("step_time") else self.work + self.wait

    @cached_property
    def least_wait(self) -> Floats:
        """In each row, the shortest wait of any rank and step: what the exchange itself takes."""
        return row_minima(total_wait(self.view, lambda metric: self.cells(metric).min, self.work))

    @property
    def first_steps(self) -> Ints:
        return np.maximum(self.bucket, self.first_step)

    @property
    def last_steps(self) -> Ints:
        return np.minimum(self.bucket + (2**self.level - 1), min(self.last_step, self.view.newest_step or 0))


@shared
def grid(view: RunView, first_step: int, last_step: int, level: int = 0) -> Grid:
    return Grid(view, first_step, last_step, level)


def window_grid(view: RunView) -> Grid:
    return grid(view, view.window_start, MAX_STEP)


def level_for(first_step: int, last_step: int, columns: int) -> int:
    """The finest level at which a range fills at most `columns` buckets."""
    level = (max(last_step - first_step, 0) // (columns + 1)).bit_length()
    while (last_step >> level) - (first_step >> level) >= columns:
        level += 1
    return level
