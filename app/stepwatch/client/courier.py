"""Carries one process's records to the server, for a live job and for `stepwatch sync` alike."""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from stepwatch.client.batches import Record
from stepwatch.client.http import Connection, Refused, run_path
from stepwatch.client.tickets import Seat, Ticket

WINDOW_BYTES = 2**20
WINDOW_RECORDS = 500
_NEWCOMER_WAIT = 2.0
_NEVER_ACCEPTED = (400, 410, 413, 422)


def join(connection: Connection, ticket: Ticket) -> Seat:
    """Shows the ticket to the server, which answers with the run and attempt."""
    for patient in (ticket.elastic, False):
        body = asdict(ticket) | {"elastic": patient}
        body["age"] = max(0.0, time.time() - body.pop("time"))  # Nodes' clocks are not to be trusted.
        match connection.post("/api/v1/launches", body):
            case {"run": str(run), "attempt": int(attempt)}:
                return Seat(run, attempt)
            case {"wait": True}:  # A node that was in the job before may come, and say which run it is.
                time.sleep(max(0.0, _NEWCOMER_WAIT - body["age"]))
    return Seat(ticket.run, ticket.restarts + ticket.requeues)


class Courier:
    """`on_refusal` gets each record that the server will never take. Other failures are raised."""

    def __init__(
        self, connection: Connection, seat: Seat, on_refusal: Callable[[Record, Refused], None]
    ) -> None:
        self.seat = seat
        self.sent_bytes = 0
        self.sent_values = 0
        self._connection = connection
        self._on_refusal = on_refusal

    def deliver(self, records: list[Record], heartbeat: Callable[[], Mapping[str, Any]] = dict) -> None:
        """Empties `records`, removing each as it is taken. All metrics go in one request."""
        while records:
            first = records[0]
            together = first.route == "metrics"
            group = [record for record in records if record.route == "metrics"] if together else [first]
            try:
                self._send(group, heartbeat())
            except Refused as refusal:
                if refusal.status not in _NEVER_ACCEPTED:
                    raise
                for record in group:
                    self._send_alone(record, refusal if len(group) == 1 or refusal.status == 410 else None)
            records[:] = (
                [record for record in records if record.route != "metrics"] if together else records[1:]
            )

    def beat(self, heartbeat: Mapping[str, Any]) -> None:
        self.deliver([Record.of("heartbeat", heartbeat)])

    def _send_alone(self, record: Record, refusal: Refused | None) -> None:
        """So that one bad batch does not cost those sent with it."""
        if refusal is None:
            try:
                return self._send([record], {})
            except Refused as error:
                if error.status not in _NEVER_ACCEPTED:
                    raise
                refusal = error
        return self._on_refusal(record, refusal)

    def _send(self, group: list[Record], heartbeat: Mapping[str, Any]) -> None:
        route, body = group[0].route, group[0].body
        attempt = {"attempt": self.seat.attempt}
        if route == "metrics":
            beat = {_ON_A_BATCH[name]: value for name, value in heartbeat.items() if name in _ON_A_BATCH}
            batches = [_with(record.body, attempt) for record in group[:-1]]
            batches.append(_with(group[-1].body, attempt | beat))
            body = b"[%s]" % b",".join(batches) if len(batches) > 1 else batches[0]
        elif route in ("finish", "heartbeat"):
            body = _with(body, attempt)
        if route == "run":
            self._connection.put(run_path(self.seat.run), body)
        else:
            self._connection.post(run_path(self.seat.run, f"/{route}"), body)
        self.sent_bytes += len(body)
        self.sent_values += sum(record.values for record in group)


_ON_A_BATCH = {"step": "heartbeat_step", "phase": "phase", "phase_age": "phase_age"}


def _with(body: bytes, fields: Mapping[str, Any]) -> bytes:
    """Adds fields to an encoded, non-empty JSON object without parsing it."""
    return json.dumps(fields).encode()[:-1] + b"," + body[1:]
