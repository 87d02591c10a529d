"""What the Lightning logger and the Transformers callback share."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from stepwatch.client.endings import ending_of
from stepwatch.client.notices import Notices
from stepwatch.client.run import Run
from stepwatch.client.session import Session
from stepwatch.client.start import activate, current_session, init

P = ParamSpec("P")

_notices = Notices()


def harmless(callback: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(callback)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            callback(*args, **kwargs)
        except Exception as error:
            _notices.fault(callback.__name__, error)

    return guarded


class FrameworkRun:
    """The job's own run if it has called `init`, else one that the framework starts and finishes."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self._session: Session | None = None
        self._owned = False
        self._failed = False

    @property
    def id(self) -> str | None:
        return self._session.run_id if self._session else self.settings.get("id")

    def session(self) -> Session | None:
        """Starts the run when first asked. After `finish` it adds to the same attempt, as for a test pass."""
        if (self._session is not None and self._session.open) or self._failed:
            return self._session
        if self._session is not None and self._owned:
            self._session = self._session.again()
            activate(self._session, self.settings.get("gpus", True))
        elif (session := current_session()) is not None:
            self._session = session
        else:
            self._failed = True  # Until `init` has returned, so that a wrong setting is tried only once.
            self._session, self._owned, self._failed = init(**self.settings)._session, True, False
        return self._session

    def run(self) -> Run:
        return Run(self.session())

    def log(self, values: dict[str, Any], step: int) -> None:
        """Logs, and leaves a run that had finished as it was."""
        finished = self._session is not None and not self._session.open
        self.run().log(values, step)
        if finished:
            self.finish()

    def finish(self) -> None:
        if self._session is not None and self._session.timer is not None:
            self._session.timer.close()
        if self._owned:
            Run(self._session).finish()

    def fail(self, error: BaseException) -> None:
        if self._owned and self._session is not None:
            self._session.close(ending_of(error))

    def __getstate__(self) -> dict[str, Any]:
        """A spawned rank starts its own part of the run."""
        return {"settings": self.settings, "_session": None, "_owned": False, "_failed": False}
