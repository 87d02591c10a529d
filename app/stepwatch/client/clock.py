"""Divides the training thread's time among phases."""

from array import array
from collections.abc import Callable, Mapping
from threading import get_ident
from time import perf_counter
from typing import Protocol

OTHER = ""  # Part of the step, but of no phase.
GAP = " gap"  # Between two phases: what comes next decides whose time it was.
PAUSES = frozenset({"checkpoint", "evaluation"})  # Not part of any step.

Seconds = dict[str, float]


class Timeline(Protocol):
    """The same phases as an accelerator lives through them, some time after the host."""

    def mark(self, phase: str) -> None: ...
    def settle(self, phase: str) -> None: ...
    def take(self, phase: str) -> tuple[Callable[[], bool], Callable[[], Seconds]]: ...
    def stuck_in(self) -> str | None: ...


class PhaseClock:
    """At each moment the thread is in exactly one phase, so the phases add up to the step."""

    def __init__(self) -> None:
        self.phase = OTHER
        self.entered = perf_counter()
        self.thread = get_ident()
        self.timeline: Timeline | None = None
        self._counted_until = self.entered
        self._seconds: Seconds = {}

    def switch(self, phase: str) -> str:
        """Returns the phase that ended."""
        now, ended = perf_counter(), self.phase
        self._seconds[ended] = self._seconds.get(ended, 0.0) + now - self._counted_until
        self.entered = self._counted_until = now
        self.phase = phase
        if self.timeline is not None:
            self.timeline.mark(phase)
        return ended

    def settle(self, phase: str) -> None:
        """Gives the gaps that have ended to `phase`."""
        if (gap := self._seconds.pop(GAP, None)) is not None:
            self._seconds[phase] = self._seconds.get(phase, 0.0) + gap
        if self.timeline is not None:
            self.timeline.settle(phase)

    def take(self) -> Seconds:
        """The seconds in each phase since the last call."""
        now, seconds = perf_counter(), self._seconds
        if self.phase != GAP:
            seconds[self.phase] = seconds.get(self.phase, 0.0) + now - self._counted_until
            self._counted_until = now
        self._seconds = {}
        return seconds

    def heartbeat(self) -> dict[str, str | float]:
        phase, age = self.phase, perf_counter() - self.entered
        # The host runs ahead of a GPU, so in a hang only the GPU knows the phase.
        if age > 10 and self.timeline is not None:
            phase = self.timeline.stuck_in() or phase
        if phase == OTHER:
            return {}
        return {"phase": "data" if phase == GAP else phase, "phase_age": round(max(age, 0.0), 3)}


def timing_metrics(seconds: Mapping[str, float], steps: int = 1) -> dict[str, float]:
    """`forward_time` and the rest, and `step_time`. Rounded to float32, which stores in half the space."""
    metrics, whole = {}, 0.0
    for phase, spent in seconds.items():
        if phase not in PAUSES:
            spent /= steps
            whole += spent
        if phase != OTHER and phase != GAP:
            metrics[f"{phase}_time"] = spent
    metrics["step_time"] = whole
    return dict(zip(metrics, array("f", metrics.values()), strict=True))
