"""Columns of equal length, and the few operations that all of them share."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Table:
    """Arrays may be shared with caches: never write to them."""

    FLOAT_COLUMNS: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    def column_types(cls) -> dict[str, type]:
        return {f.name: np.float64 if f.name in cls.FLOAT_COLUMNS else np.int64 for f in fields(cls)}

    @classmethod
    def empty(cls) -> Self:
        return cls(*(np.empty(0, kind) for kind in cls.column_types().values()))

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        parts = [part for part in parts if len(part)]
        if len(parts) < 2:
            return parts[0] if parts else cls.empty()
        return cls(*(np.concatenate(columns) for columns in zip(*(p.columns() for p in parts), strict=True)))

    def narrowed(self) -> Self:
        """A copy for keeping, with integers in as few bytes as they need. Use it through `widened`."""
        return type(self)(*map(_narrowed, self.columns()))

    def widened(self) -> Self:
        kinds = self.column_types().values()
        return type(self)(
            *(c.astype(kind, copy=False) for c, kind in zip(self.columns(), kinds, strict=True))
        )

    def columns(self) -> list[NDArray[Any]]:
        return list(vars(self).values())

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: slice | NDArray[Any]) -> Self:
        return type(self)(*(column[rows] for column in self.columns()))


def _narrowed(column: NDArray[Any]) -> NDArray[Any]:
    if column.dtype.kind != "i" or not len(column):
        return column.copy()
    return column.astype(np.min_scalar_type(-1 - max(int(column.max()), -int(column.min()))))


def group_starts(*keys: NDArray[Any]) -> Ints:
    """Where each stretch of rows with equal keys begins."""
    changed = np.ones(len(keys[0]), bool)
    np.not_equal(keys[0][1:], keys[0][:-1], out=changed[1:])
    for key in keys[1:]:
        changed[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(changed)


def group_ends(starts: Ints, rows: int) -> Ints:
    """One past the last row of each group."""
    return np.append(starts[1:], rows) if len(starts) else starts


def sort_order(*keys: Ints) -> Ints | None:
    """The stable order by these keys, first key first, or None when the rows are in it already."""
    if len(keys[0]) < 2:
        return None
    # One packed key sorts several times faster than lexsort.
    packed, room = None, 2**62
    for key in keys:
        low = int(key.min())
        span = int(key.max()) - low + 1
        room //= span
        if room == 0:
            return np.lexsort(keys[::-1])
        if span > 1:
            packed = key - low if packed is None else packed * span + (key - low)
    if packed is None or (packed[1:] >= packed[:-1]).all():
        return None
    return np.argsort(packed, kind="stable")
