"""Reads a metric by laying the inbox over the tiles, and later attempts over earlier ones."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from stepwatch.contract.limits import MAX_STEP
from stepwatch.data.buckets import TOP_LEVEL, Buckets, RankBuckets, fitting_level
from stepwatch.data.points import Points
from stepwatch.data.table import group_starts, sort_order
from stepwatch.store.tile_source import Tile, TileSource
from stepwatch.store.tiles import join_overviews

Summary = TypeVar("Summary", Buckets, RankBuckets)


@dataclass(slots=True)
class Stretch:
    """A range of steps that no other stretch shares, with all that holds values in it."""

    first_step: int
    last_step: int
    tiles: list[Tile]
    pending: Points | None = None
    steps: int = 0  # At least as many as it has.


class StoredColumns:
    """`visible` gives, for each attempt that counts, its last step that is not superseded.

    With `every_attempt`, a value does not replace its counterpart in an earlier attempt.
    """

    def __init__(self, source: TileSource, visible: Mapping[int, int], every_attempt: bool = False) -> None:
        self._source = source
        self._visible = dict(sorted(visible.items()))
        self._every_attempt = every_attempt
        self._pending: tuple[str, Points] | None = None

    def chunks(
        self, metric: str, first_step: int = 0, last_step: int = MAX_STEP, rank: int | None = None
    ) -> Iterator[Points]:
        """Exact values in order, about a tile at a time."""
        for stretch in self._stretches(metric, first_step, last_step, rank):
            if len(points := self._points(stretch, rank)):
                yield points

    def points(
        self, metric: str, first_step: int = 0, last_step: int = MAX_STEP, rank: int | None = None
    ) -> Points:
        return Points.concat(list(self.chunks(metric, first_step, last_step, rank)))

    def tail(self, metric: str, steps: int, last_step: int = MAX_STEP) -> Points:
        parts = []
        for stretch in reversed(self._stretches(metric, 0, last_step, None)):
            if steps <= 0:
                break
            points = self._points(stretch, None)
            starts = group_starts(points.step)
            parts.append(points if len(starts) <= steps else points[starts[-steps] :])
            steps -= len(starts)
        return Points.concat(parts[::-1])

    def buckets(
        self, metric: str, most: int, first_step: int = 0, last_step: int = MAX_STEP, rank: int | None = None
    ) -> tuple[Buckets, int]:
        stretches = self._stretches(metric, first_step, last_step, rank)
        if not stretches:
            return Buckets.empty(), 0
        level = _level_if_evenly_spread(stretches, most)
        rows = self._summarise(Buckets, ("coarse", "fine"), stretches, level, rank)
        steps, filled = int(rows.steps.sum()), len(group_starts(rows.first_step >> level))
        if level and (steps <= most * len(self._visible) or filled * 4 < most):
            # The steps are bunched, or fewer than the tiles suggested: start from a level that is too fine.
            level = min(level, max(0, (steps // (most * len(self._visible))).bit_length() - 1))
            rows = self._summarise(Buckets, ("coarse", "fine"), stretches, level, rank)
            level += fitting_level(rows.first_step >> level, most)
            rows = rows.coarsened(level)
        return rows, level

    def rank_buckets(
        self, metric: str, level: int, first_step: int = 0, last_step: int = MAX_STEP
    ) -> RankBuckets:
        stretches = self._stretches(metric, first_step, last_step, None)
        return self._summarise(RankBuckets, ("by_rank",), stretches, level, None)

    def _summarise(
        self,
        kind: type[Summary],
        overviews: Sequence[str],
        stretches: list[Stretch],
        level: int,
        rank: int | None,
    ) -> Summary:
        """From an overview that is fine enough where a tile stands alone and whole, else from values."""
        by_overview: dict[str | None, list[Stretch]] = defaultdict(list)
        for stretch in stretches:
            by_overview[_usable_overview(stretch, overviews, level, rank)].append(stretch)
        exact, matrices = by_overview.pop(None, []), []
        for column, alone in by_overview.items():
            assert column is not None
            found = self._source.overviews(kind, column, [stretch.tiles[0] for stretch in alone])
            matrices += [matrix for matrix in found if matrix is not None]
            exact += [stretch for stretch, matrix in zip(alone, found, strict=True) if matrix is None]
        parts = [kind.of(self._points(stretch, rank), level) for stretch in exact]
        parts.insert(0, join_overviews(kind, matrices))
        rows = kind.concat(parts)
        return rows.coarsened(level) if len(rows) else rows

    def _points(self, stretch: Stretch, rank: int | None) -> Points:
        parts = []
        for tile in stretch.tiles:
            last_step = min(stretch.last_step, self._visible[tile.attempt])
            points = self._source.points(tile).between(stretch.first_step, last_step)
            parts.append(points if rank is None else points[points.rank == rank])
        return self._overlaid(parts if stretch.pending is None else [*parts, stretch.pending])

    def _overlaid(self, parts: list[Points]) -> Points:
        """Sorted parts as one. Within an attempt, a later part wins."""
        if len(parts) == 1:
            return parts[0]
        points = Points.concat(parts)
        keys = points.step, points.rank, points.attempt
        if (order := sort_order(*keys)) is not None:
            points = points[order]
        if not self._every_attempt:
            return points.last_wins()
        starts = group_starts(points.step[::-1], points.rank[::-1], points.attempt[::-1])
        return points[len(points) - 1 - starts[::-1]]

    def _pending_points(self, metric: str) -> Points:
        if self._pending is None or self._pending[0] != metric:
            parts = [
                points.between(0, last_step)
                for attempt, last_step in self._visible.items()
                if len(points := self._source.pending.points(metric, attempt))
            ]
            self._pending = metric, self._overlaid(parts)
        return self._pending[1]

    def _stretches(self, metric: str, first_step: int, last_step: int, rank: int | None) -> list[Stretch]:
        stretches: list[Stretch] = []
        for tile in sorted(self._source.tiles_of(metric), key=lambda tile: tile.first_step):
            low = max(first_step, tile.first_step)
            high = min(last_step, tile.last_step, self._visible.get(tile.attempt, -1))
            if low > high or (rank is not None and not tile.first_rank <= rank <= tile.last_rank):
                continue
            if stretches and low <= stretches[-1].last_step:
                stretches[-1].last_step = max(high, stretches[-1].last_step)
                stretches[-1].tiles.append(tile)
                stretches[-1].steps += tile.steps
            else:
                stretches.append(Stretch(low, high, [tile], None, tile.steps))
        pending = self._pending_points(metric).between(first_step, last_step)
        return _with_pending(stretches, pending if rank is None else pending[pending.rank == rank])


def _with_pending(stretches: list[Stretch], pending: Points) -> list[Stretch]:
    """Shares inbox values out among the stretches, and makes new ones of those that fall between."""
    if not len(pending):
        return stretches
    edges = [edge for stretch in stretches for edge in (stretch.first_step, stretch.last_step + 1)]
    cuts = [0, *np.searchsorted(pending.step, edges).tolist(), len(pending)]
    result = []
    for place in range(len(cuts) - 1):
        stretch = stretches[place // 2] if place % 2 else None
        if cuts[place] < cuts[place + 1]:
            points = pending[cuts[place] : cuts[place + 1]]
            stretch = stretch or Stretch(int(points.step[0]), int(points.step[-1]), [])
            stretch.pending = points
            stretch.steps += len(group_starts(points.step))
        if stretch:
            result.append(stretch)
    return result


def _usable_overview(stretch: Stretch, overviews: Sequence[str], level: int, rank: int | None) -> str | None:
    if len(stretch.tiles) != 1 or stretch.pending is not None:
        return None
    tile = stretch.tiles[0]
    whole = stretch.first_step == tile.first_step and stretch.last_step == tile.last_step
    if whole and not tile.damaged and (rank is None or tile.first_rank == tile.last_rank):
        for column in overviews:
            own_level = getattr(tile, f"{column}_level")
            if own_level is not None and own_level <= level:
                return column
    return None


def _level_if_evenly_spread(stretches: list[Stretch], most: int) -> int:
    """The finest level that is sure to give at most `most` buckets, from the stretches' bounds alone."""
    first, last, steps = np.array([(s.first_step, s.last_step, s.steps) for s in stretches]).T
    levels = np.arange(TOP_LEVEL + 1)[:, None]
    first, last = first >> levels, last >> levels
    filled = np.minimum(steps, last - first + 1).sum(axis=1) - (last[:, :-1] == first[:, 1:]).sum(axis=1)
    return int(np.argmax(filled <= most))
