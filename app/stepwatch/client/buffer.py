"""Where logged values wait for the background thread. Takes no lock, so it cannot make a job wait."""

import struct
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from stepwatch.client.notices import Notices
from stepwatch.client.values import PLAIN_TYPES, Lazy, OnDevice, Unusable, flatten, to_number
from stepwatch.contract.errors import Invalid
from stepwatch.contract.limits import MAX_METRICS_PER_RUN, check_metric_name

# Metric names, and the step, the time and their values as packed doubles.
Row = tuple[tuple[str, ...], bytes]

MAX_BUFFER_BYTES = 256 * 2**20
EARLY_VALUES = 20_000  # This many are sent without waiting for the next tick.
_ROW_OVERHEAD_BYTES = 120
_MOST_LAYOUTS = 1000
_MOST_WAITING = 50_000
_RENAMED = {"time": "time_", "step": "step_"}  # These two are a batch's own columns.


@dataclass(frozen=True, slots=True)
class _Layout:
    names: tuple[str, ...]
    pack: Callable[..., bytes]
    early_rows: int
    most_rows: int


class _Waiting(NamedTuple):
    step: int
    time: float
    ready: Callable[[], bool]
    read: Callable[[], Mapping[str, float]]


class RowBuffer:
    """Any thread may add; one takes. `wake` is called when there is enough to send early."""

    def __init__(self, notices: Notices, wake: Callable[[], None]) -> None:
        self.rows: deque[Row] = deque()
        self.dropped = 0
        self.logged_names: set[str] = set()  # By the job itself, as against measured for it.
        self.woken = False
        self._notices = notices
        self._wake = wake
        self._layouts: dict[tuple[Any, ...], _Layout] = {}  # Only of names that the job logged.
        self._measured_layouts: dict[tuple[str, ...], _Layout] = {}
        self._waiting: deque[_Waiting] = deque()
        self._lazy: deque[tuple[int, float, str, Lazy]] = deque()

    def add(self, values: Mapping[Any, Any], step: int, time: float) -> None:
        if self._waiting:
            self.poll()
        # In a real job this runs with cold caches, where a plain loop beats `map` and set methods.
        numbers = [*values.values()]
        for number in numbers:
            if type(number) is not float and type(number) not in PLAIN_TYPES:
                return self._add_carefully(values, step, time)
        if (layout := self._layouts.get(tuple(values))) is None:
            return self._add_carefully(values, step, time)
        try:
            if len(self.rows) < layout.early_rows:
                return self.rows.append((layout.names, layout.pack(step, time, *numbers)))
            return self._append(layout, step, time, numbers)
        except struct.error:  # An integer past the range of a double.
            return self._add_carefully(values, step, time)

    def add_measured(self, values: Mapping[str, float], step: int, time: float) -> None:
        """Adds the client's own measurements, except those that the job logs itself."""
        if not self.logged_names.isdisjoint(values):
            values = {name: value for name, value in values.items() if name not in self.logged_names}
        self._add_checked(self._measured_layouts, values, step, time)

    def add_measured_when(
        self, ready: Callable[[], bool], read: Callable[[], Mapping[str, float]], step: int, time: float
    ) -> None:
        def unlogged() -> dict[str, float]:
            return {name: value for name, value in read().items() if name not in self.logged_names}

        self.poll()
        self._wait(_Waiting(step, time, ready, unlogged))

    def poll(self) -> bool:
        """Takes in what CUDA has finished, and says whether that was all.

        This runs on the training thread, since a CUDA call from another can break a graph capture.
        """
        while self._waiting:
            try:
                waiting = self._waiting.popleft()
            except IndexError:  # Another logging thread came first.
                break
            if not waiting.ready():
                self._waiting.appendleft(waiting)
                return False
            self._add_checked(self._measured_layouts, waiting.read(), waiting.step, waiting.time)
        return True

    def abandon_waiting(self) -> None:
        self.dropped += len(self._waiting)
        self._waiting.clear()

    def read_lazy(self) -> None:
        """For the background thread, since it may wait for a device."""
        for _ in range(len(self._lazy)):
            step, time, name, lazy = self._lazy.popleft()
            try:
                self._add_checked(self._measured_layouts, {name: float(lazy.read())}, step, time)
            except Exception as error:
                self._skip(name, error)

    def _add_carefully(self, values: Mapping[Any, Any], step: int, time: float) -> None:
        numbers: dict[str, float] = {}
        for name, value in flatten(values):
            if value is None:
                continue
            try:
                number = to_number(value)
                if name not in self.logged_names:
                    name = self._admit(name)
            except Exception as error:
                self._skip(name, error)
                continue
            if isinstance(number, float):
                numbers[name] = number
            elif isinstance(number, OnDevice):
                self._wait(_Waiting(step, time, number.event.query, _reader(name, number.host)))
            elif len(self._lazy) < _MOST_WAITING:
                self._lazy.append((step, time, name, number))
            else:
                self.dropped += 1
        self._add_checked(self._layouts, numbers, step, time)

    def _admit(self, name: str) -> str:
        name = check_metric_name(_RENAMED.get(name, name))
        if len(self.logged_names) >= MAX_METRICS_PER_RUN - 100 and name not in self.logged_names:
            raise Unusable(f"a run holds at most {MAX_METRICS_PER_RUN:,} metric names")
        self.logged_names.add(name)
        return name

    def _skip(self, name: str, error: Exception) -> None:
        cause = str(error) if isinstance(error, Unusable | Invalid) else repr(error)
        self._notices.once(("value", name), f"Skipping {name[:80]!r}: {cause.rstrip('.')}.")

    def _wait(self, waiting: _Waiting) -> None:
        if len(self._waiting) < _MOST_WAITING:
            self._waiting.append(waiting)
        else:
            self.dropped += 1

    def _add_checked(
        self, layouts: dict[Any, _Layout], values: Mapping[str, float], step: int, time: float
    ) -> None:
        if not values:
            return
        names = tuple(values)
        if (layout := layouts.get(names)) is None:
            if len(layouts) >= _MOST_LAYOUTS:
                layouts.clear()
            packer = struct.Struct(f"{len(names) + 2}d")
            most_rows = MAX_BUFFER_BYTES // (packer.size + _ROW_OVERHEAD_BYTES)
            early_rows = min(EARLY_VALUES // len(names), most_rows)
            layout = layouts[names] = _Layout(names, packer.pack, early_rows, most_rows)
        self._append(layout, step, time, values.values())

    def _append(self, layout: _Layout, step: int, time: float, numbers: Iterable[float]) -> None:
        if len(self.rows) >= layout.early_rows:
            if len(self.rows) >= layout.most_rows:
                self.dropped += len(layout.names)
                return
            if not self.woken:
                self.woken = True
                self._wake()
        self.rows.append((layout.names, layout.pack(step, time, *numbers)))


def _reader(name: str, host: Any) -> Callable[[], dict[str, float]]:
    return lambda: {name: float(host.reshape(()).tolist())}
