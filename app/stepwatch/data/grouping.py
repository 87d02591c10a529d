"""Rows in groups, for sums and extremes: by position if they are sorted, else by scattering."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwatch.data.table import Floats, Ints, group_ends, group_starts, sort_order

_CELLS_PER_ROW = 4  # Past this, the keys are too sparse to scatter into a grid of them.


@dataclass(frozen=True)
class Adjacent:
    """Each group's rows are next to one another."""

    starts: Ints
    rows: int

    def sizes(self) -> Ints:
        return group_ends(self.starts, self.rows) - self.starts

    def reduce(self, how: np.ufunc, values: NDArray[Any]) -> NDArray[Any]:
        return how.reduceat(values, self.starts)


@dataclass(frozen=True)
class Scattered:
    """`group` is each row's."""

    group: Ints
    count: Ints

    def sizes(self) -> Ints:
        return self.count

    def reduce(self, how: np.ufunc, values: NDArray[Any]) -> NDArray[Any]:
        """`how` is `add`, `fmin` or `fmax`."""
        result: Ints | Floats = np.full(len(self.count), 0 if how is np.add else np.nan, values.dtype)
        how.at(result, self.group, values)
        return result


Grouping = Adjacent | Scattered


def group_by(*keys: Ints) -> tuple[Grouping, list[Ints]]:
    """Groups in the order of these keys, first key first, and each group's keys. There must be a row."""
    rows, lows = len(keys[0]), [int(key.min()) for key in keys]
    spans = [int(key.max()) - low + 1 for key, low in zip(keys, lows, strict=True)]
    if max(spans[1:]) > 1 and math.prod(spans) <= _CELLS_PER_ROW * rows:
        cell = keys[0] - lows[0]
        for key, low, span in zip(keys[1:], lows[1:], spans[1:], strict=True):
            if span > 1:
                cell *= span
                cell += key - low
        count = np.bincount(cell)
        filled = np.flatnonzero(count)
        group = cell if len(filled) == len(count) else (np.cumsum(count > 0) - 1)[cell]
        places = np.unravel_index(filled, spans)
        return Scattered(group, count[filled]), [at + low for at, low in zip(places, lows, strict=True)]
    order = sort_order(*keys)
    if order is None:
        starts = group_starts(*keys)
        return Adjacent(starts, rows), [key[starts] for key in keys]
    starts = group_starts(*(key[order] for key in keys))
    count, group = Adjacent(starts, rows).sizes(), np.empty(rows, np.int64)
    group[order] = np.repeat(np.arange(len(starts)), count)
    return Scattered(group, count), [key[order[starts]] for key in keys]
