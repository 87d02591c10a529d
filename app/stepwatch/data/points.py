"""Exact values of one metric."""

from dataclasses import dataclass

import numpy as np

from stepwatch.contract.scalars import spell_number
from stepwatch.data.table import Floats, Ints, Table, group_ends, group_starts, sort_order


@dataclass(frozen=True)
class Points(Table):
    """One row for each value, by step and then rank. `time` is Unix seconds, NaN when unknown."""

    FLOAT_COLUMNS = frozenset({"time", "value"})

    step: Ints
    rank: Ints
    attempt: Ints
    time: Floats
    value: Floats

    def between(self, first_step: int, last_step: int) -> "Points":
        """The rows from one step to another, both included."""
        start = np.searchsorted(self.step, first_step, "left")
        return self[start : np.searchsorted(self.step, last_step, "right")]

    def newest_steps(self, steps: int) -> "Points":
        starts = group_starts(self.step)
        return self if len(starts) <= steps else self[starts[-steps] :]

    def last_wins(self) -> "Points":
        """Rows in any order, sorted, keeping the last that was given for each step and rank."""
        order = sort_order(self.step, self.rank)
        points = self if order is None else self[order]
        starts = group_starts(points.step, points.rank)
        return points if len(starts) == len(points) else points[group_ends(starts, len(points)) - 1]


def spelled(values: Floats) -> list[float | str]:
    """With non-finite values as the strings that the contract gives them."""
    plain = values.tolist()
    for place in np.flatnonzero(~np.isfinite(values)).tolist():
        plain[place] = spell_number(plain[place])
    return plain
