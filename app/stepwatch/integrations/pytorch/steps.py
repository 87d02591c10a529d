"""Turns the moments of a PyTorch step into phases."""

import time
from collections.abc import Callable, Mapping
from threading import get_ident
from typing import Any

import torch

from stepwatch.client.clock import GAP, OTHER, PAUSES, Seconds, timing_metrics
from stepwatch.client.session import Session
from stepwatch.integrations.pytorch import waits
from stepwatch.integrations.pytorch.cuda import CudaTimeline
from stepwatch.integrations.pytorch.numbering import Numbering
from stepwatch.integrations.pytorch.tensors import tensors_in

_MOST_OUTPUTS = 8


class TorchSteps:
    """The session's step timer. Its callers are `watch`'s hooks and the frameworks' callbacks."""

    def __init__(self, session: Session, model: Any, numbering: Numbering) -> None:
        self.session = session
        self.clock = session.clock
        self.active = True
        self.in_step = False
        self.had_backward = False
        self.on_backward: Callable[[], None] = lambda: None
        self.on_close: list[Callable[[], None]] = []
        self._model = model
        self._numbering = numbering
        self._queue_callback = torch.autograd.Variable._execution_engine.queue_callback
        self._alone = session.launch.world_size == 1
        self._started = False
        self._in_backward = False
        self._gap_is = "data"
        self._counts: dict[str, int] = {}
        self._uncounted: list[dict[str, int]] = []
        self._timeline: CudaTimeline | None = None
        if session.timer is not None:
            session.timer.close()
        session.timer = self
        if not self._alone:
            waits.count_on(self.clock)

    def begin_forward(self, counts: dict[str, int]) -> None:
        clock = self.clock
        clock.thread = get_ident()
        if not self.in_step:
            self._begin_step()
        self._in_backward = False
        clock.switch("forward")
        clock.settle("data")
        self._gap_is = "data"
        self._uncounted.append(counts)
        del self._uncounted[:-100]

    def expect_backward(self, output: Any) -> None:
        """The backward pass begins when a gradient reaches `output`. Only then do its samples count."""
        counts = self._uncounted[-1] if self._uncounted else {}

        def reached(_: Any) -> None:
            if self.active:
                try:
                    self._begin_backward(counts)
                except Exception as error:
                    self.give_up(error)

        hooked = 0
        for tensor in (output,) if type(output) is torch.Tensor else tensors_in(output):
            if tensor.grad_fn is not None and hooked < _MOST_OUTPUTS:
                hooked += 1
                tensor.register_hook(reached)
                # A view that is then changed in place loses its hooks; its base does not.
                if (base := tensor._base) is not None and base.grad_fn is not None:
                    base.register_hook(reached)

    def begin_update(self, with_closure: bool = False) -> None:
        self._in_backward = False
        self.clock.switch("update")
        self.clock.settle("update" if self.had_backward and not with_closure else "data")

    def end_step(self) -> None:
        clock, buffer, now = self.clock, self.session.buffer, time.time()
        if not self.in_step:  # No forward pass was seen, so nothing is known of the time before the update.
            self._begin_step()
            self.session.notices.once(
                "forward", "watch saw a step with no forward pass. Pass it the model that the loop calls."
            )
            clock.switch(GAP)
            clock.settle(OTHER)
        else:
            clock.switch(GAP)
            clock.settle("update")
        seconds, counts, measurable = clock.take(), self._counts, self.had_backward
        if not measurable:
            for uncounted in self._uncounted:
                self._count(uncounted)
        self._counts, self._uncounted = {}, []
        self.in_step = self.had_backward = False

        def metrics(seconds: Seconds) -> Mapping[str, float]:
            measured = timing_metrics(seconds)
            if not measurable:
                measured = {name: measured[name] for name in measured.keys() - {"forward_time", "data_time"}}
            return {**measured, **counts}

        if self._timeline is None:
            self._numbering.end(lambda step: buffer.add_measured(metrics(seconds), step, now))
        else:
            ready, read = self._timeline.take(GAP)
            self._numbering.end(
                lambda step: buffer.add_measured_when(ready, lambda: metrics(read()), step, now)
            )

    def begin_pause(self, phase: str) -> None:
        """Loading between two evaluation batches is part of the evaluation."""
        self.clock.switch(phase)
        self.clock.settle(self._gap_is)
        self._gap_is = phase

    def end_pause(self) -> None:
        self.clock.switch(GAP)

    def give_up(self, error: Exception) -> None:
        """The hooks stay, and do nothing: one cannot be removed while it is being called."""
        self.session.notices.fault("Timing steps", error)
        self._stop()

    def entered(self, phase: str) -> None:
        pass

    def logged(self, step: int | None) -> int:
        return self._numbering.logged(step)

    def close(self) -> None:
        self._stop()
        self._numbering.release()
        while self.on_close:
            self.on_close.pop()()

    def _stop(self) -> None:
        self.active = False
        self.session.timer = self.clock.timeline = None
        self.clock.switch(OTHER)
        waits.count_on(None)

    def _begin_step(self) -> None:
        if not self._started:
            self._started = True
            self.clock.switch(OTHER)
            self.clock.take()  # Set-up is not part of the first step.
            parameter = next(self._model.parameters(), None)
            if parameter is not None and parameter.is_cuda:
                self.clock.timeline = self._timeline = CudaTimeline(torch.cuda, parameter.device)
        if self._timeline is not None:
            self._timeline.follow_stream()
        self._numbering.begin()
        self.in_step = True

    def _begin_backward(self, counts: dict[str, int]) -> None:
        if not self._in_backward and self.in_step and self.clock.phase not in PAUSES:
            self.on_backward()
            if not self.in_step:
                self._begin_step()
            self._in_backward = self.had_backward = True
            self.clock.switch("backward")
            self.clock.settle("forward")
            self._queue_callback(self._gradients_computed)
        self._count(counts)

    def _count(self, counts: dict[str, int]) -> None:
        for name, count in counts.items():
            self._counts[name] = self._counts.get(name, 0) + count
        counts.clear()

    def _gradients_computed(self) -> None:
        """The engine runs its callbacks in order. DDP's, which waits for the other ranks, is the next."""
        try:
            if self._alone:
                return self._gradients_synced()
            self.clock.switch("gradient_sync")
            self._queue_callback(self._gradients_synced)
        except Exception as error:
            self.give_up(error)
        return None

    def _gradients_synced(self) -> None:
        try:
            self._in_backward = False
            self.clock.switch(GAP)
        except Exception as error:
            self.give_up(error)
