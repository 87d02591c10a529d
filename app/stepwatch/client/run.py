"""A job's handle on its run. No method raises, and only `finish` waits."""

import sys
import time
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, Self

from stepwatch.client.clock import PAUSES, PhaseClock
from stepwatch.client.endings import FINISHED, Ending, ending_of
from stepwatch.client.phases import LoggedSteps, Phase
from stepwatch.client.reporter import PATIENCE_SECONDS
from stepwatch.client.session import Session
from stepwatch.client.settings import storable
from stepwatch.client.values import Unusable, to_step
from stepwatch.contract.limits import MAX_STEP, shown

_PHASE_ALIASES = {"eval": "evaluation", "validation": "evaluation", "sync": "gradient_sync"}


class Run:
    """Made by `stepwatch.init`. A copy in another process, such as a DataLoader worker, does nothing."""

    def __init__(self, session: Session | None = None) -> None:
        self._session = session

    @property
    def id(self) -> str | None:
        return self._session.run_id if self._session else None

    @property
    def url(self) -> str | None:
        """The run's page."""
        return self._session.page_url if self._session else None

    @property
    def attempt(self) -> int | None:
        """None until the server has been reached."""
        return self._session.seat.attempt if self._session and self._session.seat else None

    @property
    def rank(self) -> int:
        return self._session.launch.rank if self._session else 0

    @property
    def dropped(self) -> int:
        """Values that could be neither sent nor kept."""
        return self._session.reporter.dropped if self._session else 0

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        """Reports numbers for one optimizer step. Nested mappings give names like `train/loss`.

        `step` defaults to the step that `watch` is timing, else to one more than the last.
        """
        session = self._session
        if session is None or not session.open:
            return session.note_late_call() if session else None
        try:
            if "step" in values and (step is None or values["step"] is step or _equal(values["step"], step)):
                step = values["step"]
                values = {name: value for name, value in values.items() if name != "step"}
            if step is not None and not (type(step) is int and 0 <= step <= MAX_STEP):
                step = to_step(step)
            if session.timer is not None:
                step = _timed_step(session, step)
            elif step is None:
                step = session.step + 1
            session.step = step
            session.buffer.add(values, step, time.time())
        except Unusable as error:
            given = shown(step) if isinstance(step, int | float | str) else f"a {type(step).__name__}"
            session.notices.once("step", f"Skipping values logged at step {given}: {error}.")
        except Exception as error:
            if isinstance(values, Mapping):
                session.notices.fault("log", error)
            else:
                session.notices.once("mapping", 'log takes a mapping, as in log({"loss": 0.5}, step=1).')
        return None

    def phase(self, name: str) -> Phase:
        """Times a `with` block as `<name>_time`, and names it in heartbeats.

        The parts of a step are `data`, `forward`, `backward`, `gradient_sync`, `update` and `wait`.
        `checkpoint` and `evaluation` are pauses, left out of `step_time`. Any other word may be used too.
        """
        clock: PhaseClock | None = None
        if (session := self._session) is not None and session.open:
            if isinstance(name, str) and name.isprintable() and 0 < len(name.strip()) <= 100:
                name, clock = _PHASE_ALIASES.get(name, name.strip()), session.clock
            else:
                session.notices.once("phase", "A phase's name must be 1 to 100 printable characters.")
        return Phase(name, clock, self._entered)

    def event(self, kind: str, message: str = "", step: int | None = None) -> None:
        """Marks something on the charts. `kind` is `checkpoint`, `evaluation` or `note`."""
        self._guarded(
            "event",
            lambda session: session.event(
                storable(kind, 100), storable(message), None if step is None else to_step(step)
            ),
        )

    def update(self, **settings: Any) -> None:
        """Changes settings that `init` takes, such as `plan={"total_steps": 5000}`."""
        self._guarded("update", lambda session: session.update(settings))

    def finish(self, status: str | None = None, *, timeout: float = PATIENCE_SECONDS) -> None:
        """Ends this rank's part, as `finished` (the default), `preempted` or `failed`.

        Sends all that is left while the server takes it. After `timeout` seconds without progress,
        the rest stays in the spool for `stepwatch sync`.
        """

        def finish(session: Session) -> None:
            known = status in (None, "finished", "preempted", "failed")
            if not known:
                session.notices.once("status", f"{shown(status)} is not finished, preempted or failed.")
            session.handling = sys.exception()
            session.close(Ending(status) if status and known else FINISHED, timeout)

        self._guarded("finish", finish)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._guarded("finish", lambda session: session.close(ending_of(error)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, ()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __copy__(self) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<stepwatch.Run {self.id or 'inert'}>"

    def _entered(self, phase: str) -> None:
        def enter(session: Session) -> None:
            if session.timer is None:
                session.timer = LoggedSteps(session.clock, session.buffer)
            session.timer.entered(phase)
            if phase in PAUSES and session.launch.rank == 0 and session.clock.phase != phase:
                session.event(phase, "", None)

        self._guarded("phase", enter)

    def _guarded(self, name: str, action: Callable[[Session], None]) -> None:
        if self._session is not None and self._session.open:
            try:
                action(self._session)
            except Exception as error:
                self._session.notices.fault(name, error)


def _timed_step(session: Session, step: int | None) -> int:
    assert session.timer is not None
    if (timed := session.timer.logged(step)) is not None:
        return timed
    session.timer.logged(session.step + 1)
    return session.step + 1


def _equal(value: object, step: object) -> bool:
    return isinstance(value, int | float) and isinstance(step, int) and value == step
