"""One process's part in a run: the state behind a `Run`, shared with the integrations."""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from stepwatch.client.clock import PhaseClock
from stepwatch.client.endings import TERMINATED, Ending
from stepwatch.client.http import default_token
from stepwatch.client.launch import Launch, number
from stepwatch.client.notices import Notices, say
from stepwatch.client.phases import StepTimer
from stepwatch.client.reporter import PATIENCE_SECONDS, Reporter
from stepwatch.client.settings import settings_body, storable, without
from stepwatch.client.spool import DEFAULT_LIMIT_BYTES, Spool
from stepwatch.client.tickets import Seat, Ticket
from stepwatch.contract.config import SECTIONS

_DEVICE_PATIENCE_SECONDS = 0.5
_TERMINATION_PATIENCE_SECONDS = 1.0


class Session:
    def __init__(
        self, url: str | None, launch: Launch, ticket: Ticket, stage: int | None, spool: Path
    ) -> None:
        self.launch = launch
        self.ticket = ticket
        self.notices = Notices()
        self.clock = PhaseClock()
        self.timer: StepTimer | None = None
        self.step = -1  # The last one logged.
        self.open = False
        self.terminated = False
        self.announce = launch.rank == 0
        self.handling: BaseException | None = None  # What was being raised when `finish` was called.
        self.sections: dict[str, dict[str, Any]] = {}  # As sent so far.
        self.on_close: list[Callable[[], None]] = []
        self._url, self._stage, self._spool = url, stage, spool
        self._pid = os.getpid()
        self._secret = (default_token() or "").strip()
        self._where = {"rank": launch.rank, "node": storable(launch.node, 250)}
        megabytes = number(os.environ, "STEPWATCH_SPOOL_MB")
        self.reporter = Reporter(
            url,
            Spool.new(spool, ticket, DEFAULT_LIMIT_BYTES if megabytes is None else megabytes * 2**20),
            self._where if stage is None else {**self._where, "stage": stage},
            self.notices,
            self._heartbeat,
            self._seated,
        )
        self.buffer = self.reporter.buffer

    def start(self) -> None:
        self.open = True
        self.reporter.start()

    def again(self) -> "Session":
        """A session, not yet started, that adds to the same attempt after this one has closed."""
        session = Session(self._url, self.launch, self.ticket, self._stage, self._spool)
        session.reporter.outbox.spool.seat = self.seat
        session.step, session.sections, session.announce = self.step, self.sections, False
        return session

    @property
    def seat(self) -> Seat | None:
        return self.reporter.outbox.spool.seat

    @property
    def run_id(self) -> str:
        return self.seat.run if self.seat else self.ticket.run

    @property
    def page_url(self) -> str | None:
        connection = self.reporter.sender.connection
        return f"{connection.url}/runs/{self.run_id}" if connection else None

    def update(self, settings: Mapping[str, Any]) -> None:
        body = settings_body(settings, self._secret, self.sections)
        for name in SECTIONS.keys() & body.keys():
            self.sections[name] = {**self.sections.get(name, {}), **body[name]}
        self.reporter.post("run", body)

    def fill_in(self, **sections: Mapping[str, Any]) -> None:
        """Sets the fields that the job has not set itself."""
        missing = {
            name: {
                key: value
                for key, value in section.items()
                if value is not None and key not in self.sections.get(name, {})
            }
            for name, section in sections.items()
        }
        if changes := {name: section for name, section in missing.items() if section}:
            self.reporter.post("run", settings_body(changes, self._secret, self.sections))

    def event(self, kind: str, message: str, step: int | None = None, **fields: Any) -> None:
        if step is None and self.step >= 0:
            step = self.step
        event = {"kind": kind, "time": time.time(), "step": step, "message": without(self._secret, message)}
        self.reporter.post("events", {**event, **self._where, **fields})

    def note_termination(self) -> None:
        """Reports `preempted` now, but stays open: the job's own handler may still save and log."""
        if not self.terminated:
            self.terminated = True
            self._report(TERMINATED)
        self.reporter.flush(_TERMINATION_PATIENCE_SECONDS)
        self.reporter.keep()

    def close(self, ending: Ending, patience: float = PATIENCE_SECONDS) -> None:
        if not self.open:
            return
        self.open = False
        for action in (*self.on_close, self._collect_last_values):
            try:
                action()
            except Exception as error:
                self.notices.fault("finish", error)
        # After SIGTERM, a handler's exit code is no failure, and a clean return is no completion.
        crashed = ending.status == "failed" and not (ending.error or "").startswith("Exited")
        self._report(TERMINATED if self.terminated and not crashed else ending)
        self.reporter.close(patience)

    def note_late_call(self) -> None:
        if os.getpid() == self._pid:
            self.notices.once("late", "The run has finished, so what is logged now is ignored.")

    def _collect_last_values(self) -> None:
        if self.timer is not None:
            self.timer.close()
        deadline = time.monotonic() + _DEVICE_PATIENCE_SECONDS
        while not self.buffer.poll() and time.monotonic() < deadline:
            time.sleep(0.005)
        self.buffer.abandon_waiting()

    def _report(self, ending: Ending) -> None:
        body: dict[str, Any] = {"status": ending.status, "rank": self.launch.rank, "time": time.time()}
        if ending.error:
            body["error"] = storable(without(self._secret, ending.error), 20_000)
        self.reporter.post("finish", body)

    def _heartbeat(self) -> dict[str, Any]:
        step = {"step": self.step} if self.step >= 0 else {}
        return {**self._where, **step, **self.clock.heartbeat()}

    def _seated(self) -> None:
        if self.announce:
            say(f"Reporting to {self.page_url}")
