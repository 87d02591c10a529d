"""The thread that talks to the server. It may wait on the network for as long as it likes."""

import random
import threading
import time
from collections.abc import Callable, Mapping
from queue import Empty, SimpleQueue
from typing import Any

from stepwatch.client.batches import Record
from stepwatch.client.courier import Courier, join
from stepwatch.client.http import BadSetting, Connection, HttpError, Refused
from stepwatch.client.notices import Notices, say
from stepwatch.client.outbox import Outbox

HEARTBEAT_SECONDS = (2.6, 3.0)  # Just over a tick, so that a job with steps to send needs none.
_REQUEST_TIMEOUT = 20.0
_FIRST_RETRY = 0.25
_LONGEST_RETRY = 4.0
_LONGEST_RETRY_AFTER = 3600.0


class Alarm:
    """Wakes one thread. Unlike `threading.Event`, it is safe to ring from a signal handler."""

    def __init__(self) -> None:
        self._rings: SimpleQueue[None] = SimpleQueue()

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    def wait(self, seconds: float) -> None:
        try:
            self._rings.get(timeout=max(seconds, 0.0))
        except Empty:
            return


class Sender:
    def __init__(
        self,
        url: str | None,
        outbox: Outbox,
        notices: Notices,
        heartbeat: Callable[[], Mapping[str, Any]] | None,
        on_seat: Callable[[], None],
    ) -> None:
        self.alarm = Alarm()
        self.tried = threading.Event()  # The first try for a seat is over, whatever came of it.
        self.failing = False
        self.hurried = False  # The job is waiting: retry without backing off.
        self.stopped = False
        self.refused_values = 0
        self.courier: Courier | None = None
        self._outbox = outbox
        self._notices = notices
        self._heartbeat = heartbeat
        self._on_seat = on_seat
        self._random = random.Random()
        self._records: list[Record] | None = None
        self._beat_at = time.monotonic() + 1.2  # After the first tick, which may have a step to send.
        self.connection: Connection | None = None
        try:
            self.connection = Connection(url, timeout=_REQUEST_TIMEOUT)
        except BadSetting as error:
            self._fail(error)
            self.stopped = True
            self.tried.set()

    def run(self) -> None:
        if self.connection is None:
            return
        retry = _FIRST_RETRY
        while not self.stopped:
            try:
                self._work(self.connection)
                retry = _FIRST_RETRY
            except Exception as error:
                if not self.stopped:
                    self._fail(error)
                    self.tried.set()
                    self._back_off(retry, error)
                retry = min(2 * retry, _LONGEST_RETRY)
        self.connection.close()

    def _work(self, connection: Connection) -> None:
        if self.courier is None:
            self.courier = self._take_seat(connection)
            self.tried.set()
            self._on_seat()
        if self._records is None and self._outbox:
            self._records = self._outbox.take()
        if self._records is not None:
            carries_heartbeat = any(record.route in ("metrics", "finish") for record in self._records)
            self.courier.deliver(self._records, self._heartbeat or dict)
            self._records = None
            self._outbox.done()
        elif self._heartbeat and time.monotonic() >= self._beat_at and not self.hurried:
            self.courier.beat(self._heartbeat())
            carries_heartbeat = True
        else:
            self.alarm.wait(max(self._beat_at - time.monotonic(), 0.5))
            return
        if carries_heartbeat:
            self._beat_at = time.monotonic() + self._random.uniform(*HEARTBEAT_SECONDS)
        if self.failing:
            self.failing = False
            say("The server answers again. Sending what was kept.")

    def _take_seat(self, connection: Connection) -> Courier:
        spool = self._outbox.spool
        if spool.seat is None:
            for ticket in spool.earlier_tickets():  # They must get the lower attempts.
                join(connection, ticket)
        seat = spool.seat or join(connection, spool.ticket)
        self._outbox.remember(seat)
        return Courier(connection, seat, self._refused)

    def _refused(self, record: Record, refusal: Refused) -> None:
        self.refused_values += record.values
        subject = "deleted" if refusal.status == 410 else ("refused", record.route)
        self._notices.once(subject, f"The server refused what was sent to {record.route}: {refusal}")

    def _fail(self, error: Exception) -> None:
        self._outbox.spill()
        busy = isinstance(error, Refused) and error.status == 429
        if not self.failing and not busy:
            self.failing = True
            cause = str(error) if isinstance(error, HttpError) else f"Sending failed: {error!r}"
            folder = self._outbox.spool.folder.parent
            say(f"{cause.rstrip('.')}. Training goes on; values are kept in {folder} and sent later.")

    def _back_off(self, seconds: float, error: Exception) -> None:
        asked = min(getattr(error, "retry_after", None) or 0.0, _LONGEST_RETRY_AFTER)
        start, jitter = time.monotonic(), self._random.uniform(1.0, 1.25)
        while not self.stopped:
            wait = max(asked, _FIRST_RETRY if self.hurried else seconds) * jitter
            if (left := start + wait - time.monotonic()) <= 0:
                return
            self.alarm.wait(left)
