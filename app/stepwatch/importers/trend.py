"""Tells a running total, such as elapsed time, from a figure for each step that goes by the same name."""

import math


class Trend:
    def __init__(self) -> None:
        self._last: dict[int, tuple[int, float]] = {}  # By rank: step and value.
        self._up = self._level = self._down = 0
        self._least, self._most = math.inf, -math.inf

    def add(self, rank: int, step: int, value: float) -> None:
        if not math.isfinite(value):
            return
        before, earlier = self._last.get(rank, (step, 0.0))
        if step > before:
            self._up += value > earlier
            self._level += value == earlier
            self._down += value < earlier
        self._last[rank] = step, value
        self._least, self._most = min(self._least, value), max(self._most, value)

    def is_total(self, on_every_row: bool, may_be_a_share: bool) -> bool:
        """It may fall now and then, at a resume. A few rises prove little unless they are large."""
        enough = self._up >= (1 if on_every_row and not may_be_a_share else 3)
        large = self._up >= 10 or self._most >= 1.5 * self._least
        steady = self._down <= self._up / 10 and not (may_be_a_share and self._level)
        return enough and large and steady
