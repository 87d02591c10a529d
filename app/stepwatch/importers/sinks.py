"""Where an import goes: a server, or straight into a database. Both take the API's request bodies."""

import json
import time
from dataclasses import dataclass
from typing import Any, Protocol

from stepwatch.client.http import Connection, Refused, Unreachable, run_path

_PATIENCE_SECONDS = 120
_LONGEST_WAIT = 10


@dataclass(frozen=True)
class Stored:
    """What a run holds already."""

    newest_attempt: int
    has_loss: bool
    losses: list[tuple[int, float | None, float]]  # At one step: attempt, time and value.


class Sink(Protocol):
    def send(self, run_id: str, route: str, body: Any) -> None:
        """The route is under the run's path; "" is the PUT."""

    def find(self, run_id: str, step: int) -> Stored | None:
        """None if there is no such run."""

    def report(self, run_id: str) -> dict[str, Any]:
        """The run's name, findings and analytics, as the API gives them."""

    def address(self, run_id: str) -> str: ...


class ServerSink:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._answered = False

    def send(self, run_id: str, route: str, body: Any) -> None:
        encoded = json.dumps(body, separators=(",", ":")).encode()
        self._call("POST" if route else "PUT", run_path(run_id, route), encoded)

    def find(self, run_id: str, step: int) -> Stored | None:
        try:
            run = self._call("GET", run_path(run_id))
        except Refused as error:
            if error.status not in (404, 410):
                raise
            return None
        newest = max((attempt["attempt"] for attempt in run["attempts"]), default=0)
        if "loss" not in run["metrics"]:
            return Stored(newest, False, [])
        query = f"/values?metric=loss&from_step={step}&to_step={step}&superseded=true"
        found = self._call("GET", run_path(run_id, query))
        return Stored(
            newest, True, list(zip(found["attempt"], found["time"], map(float, found["value"]), strict=True))
        )

    def report(self, run_id: str) -> dict[str, Any]:
        run, findings, analytics = (
            self._call("GET", run_path(run_id, route)) for route in ("", "/findings", "/analytics")
        )
        return {"id": run_id, "name": run["name"]} | findings | analytics

    def address(self, run_id: str) -> str:
        return f"{self._connection.url}/runs/{run_id}"

    def _call(self, method: str, path: str, body: bytes | None = None) -> Any:
        """Every call is safe to repeat. A server that has never answered is not waited for."""
        deadline, wait = time.monotonic() + _PATIENCE_SECONDS, 0.25
        while True:
            try:
                reply = self._connection.call(method, path, body)
            except (Refused, Unreachable) as error:
                refused = isinstance(error, Refused)
                passing = (
                    error.temporary and error.status != 500 if isinstance(error, Refused) else self._answered
                )
                self._answered |= refused
                if not passing or time.monotonic() > deadline:
                    raise
                time.sleep(min(getattr(error, "retry_after", None) or wait, _LONGEST_WAIT))
                wait *= 2
            else:
                self._answered = True
                return reply
