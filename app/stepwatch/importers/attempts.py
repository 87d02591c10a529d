"""Gives each row its attempt. Only the leading metric, usually the loss, can start a new one."""

from collections.abc import Callable
from dataclasses import dataclass, field

from stepwatch.importers.log import Row

_MOST_HELD = 20_000


def differ(one: float, other: float) -> bool:
    return one != other and (one == one or other == other)


@dataclass
class _Rank:
    attempt: int
    step: int | None = None  # Of its leading metric.
    value: float = 0.0
    launched: bool = False
    # Rows since the leading metric's last. They may be the first of an attempt that has not shown yet.
    held: list[Row] = field(default_factory=list)
    held_before_launch: int | None = None
    last_rows: dict[str, Row] = field(default_factory=dict)  # By metric, among those that were held.


class Attempts:
    def __init__(self, first: int, emit: Callable[[int, Row], None]) -> None:
        self.first = self.newest = self._launch = first
        self.repeats_restart = True  # False where a log has several values for each step.
        self.overwritten: set[str] = set()
        self._emit = emit
        self._ranks: dict[int, _Rank] = {}
        self._stepped = False

    def launch(self) -> None:
        """The job was started again. That is a new attempt once it takes a step."""
        if self._stepped:
            self._launch, self._stepped = self.newest + 1, False
        for rank in self._ranks.values():
            if not rank.launched:
                rank.launched, rank.held_before_launch = True, len(rank.held)

    def add(self, row: Row, lead: str | None) -> None:
        step, _, number, values = row
        rank = self._ranks.get(number) or self._ranks.setdefault(number, _Rank(self._launch))
        if lead not in values:
            rank.held.append(row)
            if len(rank.held) > _MOST_HELD:
                self._release(rank, len(rank.held) // 2)
            return
        value, attempt = values[lead], max(rank.attempt, self._launch)
        if attempt == rank.attempt and rank.step is not None and step <= rank.step:
            attempt += step < rank.step or (self.repeats_restart and differ(value, rank.value))
        if attempt != rank.attempt:
            self._release(rank, self._held_from_before(rank, step))
            rank.attempt, rank.last_rows = attempt, {}
        if rank.held:
            self._release(rank, len(rank.held))
        rank.step, rank.value, rank.launched, rank.held_before_launch = step, value, False, None
        self.newest, self._stepped = max(self.newest, attempt), True
        self._emit(attempt, row)

    def pause(self) -> None:
        for rank in self._ranks.values():
            self._release(rank, len(rank.held))

    def _held_from_before(self, rank: _Rank, resumed_at: int) -> int:
        """How many of the held rows the old attempt wrote: those before any metric went back."""
        if rank.held_before_launch is not None:
            return rank.held_before_launch
        last_steps = {name: row[0] for name, row in rank.last_rows.items()}
        for place, (step, _, _, values) in enumerate(rank.held):
            if step <= resumed_at and any(step <= last_steps.get(name, -1) for name in values):
                return place
            last_steps |= dict.fromkeys(values, step)
        return len(rank.held)

    def _release(self, rank: _Rank, count: int) -> None:
        last_rows = rank.last_rows
        for row in rank.held[:count]:
            for name in row[3]:
                last = last_rows.get(name, row)
                if row[0] <= last[0] and differ(row[3][name], last[3][name]):
                    self.overwritten.add(name)
                last_rows[name] = row
            self._emit(rank.attempt, row)
        del rank.held[:count]
        if rank.held_before_launch is not None:
            rank.held_before_launch = max(rank.held_before_launch - count, 0)
