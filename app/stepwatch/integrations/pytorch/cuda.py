"""Phase times on a GPU, from CUDA events that are read a few steps later. Nothing here synchronises."""

from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from stepwatch.client.clock import GAP, Seconds

_MOST_MARKS = 50_000


class CudaTimeline:
    """An event in the compute stream at each change of phase. `cuda` is `torch.cuda`.

    Time that the GPU spends idle, waiting for the host, falls in the phase that the host was in.
    """

    def __init__(self, cuda: Any, device: Any) -> None:
        self._cuda = cuda
        self._device = device
        self._marks: list[list[Any]] = []  # The phase that begins, and its event.
        self._unsettled = 0
        self._unread: deque[list[list[Any]]] = deque(maxlen=1000)
        self.follow_stream()

    def follow_stream(self) -> None:
        """Marks stay on this stream, also those made from autograd's threads or beside side streams."""
        self._stream = self._cuda.current_stream(self._device)

    def mark(self, phase: str) -> None:
        if self._cuda.is_current_stream_capturing():
            return
        if len(self._marks) >= _MOST_MARKS:  # No step is ending: start afresh.
            self._marks, self._unsettled = [], 0
        event = self._cuda.Event(enable_timing=True)
        event.record(self._stream)
        self._marks.append([phase, event])

    def settle(self, phase: str) -> None:
        for mark in self._marks[self._unsettled : -1]:
            if mark[0] == GAP:
                mark[0] = phase
        self._unsettled = max(len(self._marks) - 1, 0)

    def take(self, phase: str) -> tuple[Callable[[], bool], Callable[[], Seconds]]:
        """Ends a step at the newest mark. Returns whether the GPU is that far, and how to read the times."""
        marks = self._marks
        self._marks, self._unsettled = [[phase, event] for _, event in marks[-1:]], 0
        self._unread.append(marks)

        def read() -> Seconds:
            if self._unread and self._unread[0] is marks:
                self._unread.popleft()
            seconds: Seconds = {}
            for (name, start), (_, end) in pairwise(marks):
                seconds[name] = seconds.get(name, 0.0) + start.elapsed_time(end) / 1000
            return seconds

        return (marks[-1][1].query if marks else lambda: True), read

    def stuck_in(self) -> str | None:
        """The phase that the GPU has begun and not ended, or None if it has caught up with the host."""
        phase = None
        try:
            for marks in (*self._unread.copy(), self._marks.copy()):
                for name, event in marks:
                    if not event.query():
                        return phase
                    phase = name
        except RuntimeError:  # After a device fault, every CUDA call fails.
            pass
        return None
