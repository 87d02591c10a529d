"""Summaries of one metric over aligned ranges of steps.

At level `k`, a bucket holds the steps that share `step >> k`, so new steps never move an old bucket and
buckets of any two parts of a run combine. Statistics cover finite values, and are NaN where there is none.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stepwatch.data.grouping import Adjacent, Grouping, group_by
from stepwatch.data.points import Points
from stepwatch.data.table import Floats, Ints, Table, group_ends, group_starts, sort_order

NO_STEP = 2**62
TOP_LEVEL = 54  # Every step is in one bucket.


@dataclass(frozen=True)
class Buckets(Table):
    """Across ranks: one row for each bucket and attempt, in that order. Level 0 is step for step.

    A step's time is that of its lowest rank, so skew between nodes' clocks does not show as jitter.
    """

    FLOAT_COLUMNS = frozenset({"first_time", "last_time", "mean", "min", "max"})

    attempt: Ints
    first_step: Ints
    last_step: Ints
    first_time: Floats
    last_time: Floats
    steps: Ints  # Distinct steps logged.
    count: Ints  # Values, finite or not.
    finite: Ints
    mean: Floats
    min: Floats
    max: Floats
    first_non_finite: Ints  # A step, or NO_STEP.

    @classmethod
    def of(cls, points: Points, level: int = 0) -> "Buckets":
        if not len(points):
            return cls.empty()
        order = sort_order(points.step >> level, points.attempt) if np.ptp(points.attempt) else None
        points = points if order is None else points[order]
        step_starts = group_starts(points.step, points.attempt)
        first_steps = group_starts(points.step[step_starts] >> level, points.attempt[step_starts])
        step_ends = group_ends(first_steps, len(step_starts))
        starts, lasts = step_starts[first_steps], step_starts[step_ends - 1]
        statistics = _statistics(points.value, Adjacent(starts, len(points)))
        first_non_finite = np.full(len(starts), NO_STEP)
        if (statistics["finite"] < statistics["count"]).any():
            marks = np.where(np.isfinite(points.value), NO_STEP, points.step)
            first_non_finite = np.minimum.reduceat(marks, starts)
        return cls(
            attempt=points.attempt[starts],
            first_step=points.step[starts],
            last_step=points.step[lasts],
            first_time=points.time[starts],
            last_time=points.time[lasts],
            steps=step_ends - first_steps,
            first_non_finite=first_non_finite,
            **statistics,
        )

    def coarsened(self, level: int) -> "Buckets":
        """Rows of this level or finer, in any order, combined into buckets of `level`."""
        order = sort_order(self.first_step >> level, self.attempt, self.first_step)
        rows = self if order is None else self[order]
        starts = group_starts(rows.first_step >> level, rows.attempt)
        if len(starts) == len(rows):
            return rows
        lasts = group_ends(starts, len(rows)) - 1
        return Buckets(
            attempt=rows.attempt[starts],
            first_step=rows.first_step[starts],
            last_step=np.maximum.reduceat(rows.last_step, starts),
            first_time=rows.first_time[starts],
            last_time=rows.last_time[lasts],
            steps=np.add.reduceat(rows.steps, starts),
            first_non_finite=np.minimum.reduceat(rows.first_non_finite, starts),
            **_combined(rows, Adjacent(starts, len(rows))),
        )

    def across_attempts(self, level: int) -> "Buckets":
        """One row for each bucket, as a chart draws it. `attempt` is then 0."""
        return replace(self, attempt=np.zeros_like(self.attempt)).coarsened(level)


@dataclass(frozen=True)
class RankBuckets(Table):
    """For each rank: one row for each bucket, attempt and rank, in that order."""

    FLOAT_COLUMNS = frozenset({"mean", "min", "max"})

    attempt: Ints
    first_step: Ints  # Where the bucket begins: a multiple of 2**level, logged or not.
    rank: Ints
    count: Ints
    finite: Ints
    mean: Floats
    min: Floats
    max: Floats

    @classmethod
    def of(cls, points: Points, level: int) -> "RankBuckets":
        if not len(points):
            return cls.empty()
        groups, (bucket, attempt, rank) = group_by(points.step >> level, points.attempt, points.rank)
        return cls(attempt, bucket << level, rank, **_statistics(points.value, groups))

    def coarsened(self, level: int) -> "RankBuckets":
        if not len(self):
            return self
        groups, (bucket, attempt, rank) = group_by(self.first_step >> level, self.attempt, self.rank)
        return RankBuckets(attempt, bucket << level, rank, **_combined(self, groups))


def fitting_level(steps: Ints, most: int, lowest: int = 0) -> int:
    """The finest level, from `lowest` up, at which these steps fill at most `most` buckets."""
    if len(steps) <= most:
        return lowest
    ordered = steps if (steps[1:] >= steps[:-1]).all() else np.sort(steps)
    # Neighbours part at every level up to the highest bit in which they differ.
    _, bits = np.frexp((ordered[1:] ^ ordered[:-1]).astype(np.float64))
    filled = len(steps) - np.cumsum(np.bincount(bits))
    return max(lowest, int(np.argmax(filled <= most)))


Statistics = dict[str, Any]  # The columns from `count` to `max`.


def _statistics(values: Floats, groups: Grouping) -> Statistics:
    count = groups.sizes()
    is_finite = np.isfinite(values)
    if is_finite.all():
        return {"count": count} | _of_finite(values, values, values, None, count, groups)
    values = np.where(is_finite, values, np.nan)
    weights = is_finite.astype(np.int64)
    finite = groups.reduce(np.add, weights)
    return {"count": count} | _of_finite(values, values, values, weights, finite, groups)


def _combined(rows: Buckets | RankBuckets, groups: Grouping) -> Statistics:
    finite = groups.reduce(np.add, rows.finite)
    figures = _of_finite(rows.mean, rows.min, rows.max, rows.finite, finite, groups)
    return {"count": groups.reduce(np.add, rows.count)} | figures


def _of_finite(
    means: Floats, lows: Floats, highs: Floats, weights: Ints | None, totals: Ints, groups: Grouping
) -> Statistics:
    def weighted_mean(terms: Floats) -> Floats:
        terms = terms if weights is None else np.where(weights > 0, terms, 0) * weights
        return groups.reduce(np.add, terms) / totals

    with np.errstate(all="ignore"):
        mean = weighted_mean(means)
        overflowed = ~np.isfinite(mean) & (totals > 0)
        if overflowed.any():
            mean[overflowed] = weighted_mean(means * 2.0**-64)[overflowed] * 2.0**64
        low, high = groups.reduce(np.fmin, lows), groups.reduce(np.fmax, highs)
        return {"finite": totals, "mean": np.clip(mean, low, high), "min": low, "max": high}
