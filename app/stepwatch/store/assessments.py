"""What the analytics last said of each run, and the alerts that wait to be sent. All opaque text here."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from stepwatch.store.database import Database
from stepwatch.store.schema import alerts, findings, runs, summaries
from stepwatch.store.statements import insert_for, upsert
from stepwatch.store.status import NOW, STATUS

SORT_KEYS = ("severity", "progress", "eta", "loss", "throughput", "efficiency")

_REFRESH_SECONDS = 5  # A live run is looked at again this long after it was due, even if nothing arrived.
_DUE = (
    sa.select(runs.c.key, runs.c.id)
    .outerjoin_from(runs, summaries, summaries.c.run_key == runs.c.key)
    .where(
        runs.c.id.is_not(None),
        summaries.c.run_key.is_(None)
        | (summaries.c.status != STATUS)
        | ((summaries.c.version != runs.c.version) & (summaries.c.due_at <= NOW))
        | (summaries.c.status.in_(("running", "stalled")) & (summaries.c.due_at + _REFRESH_SECONDS <= NOW)),
    )
)


@dataclass(frozen=True)
class Alert:
    event_id: str
    payload: str
    tries: int = 0


class Assessments:
    def __init__(self, database: Database) -> None:
        self._database = database

    def due(self, run_key: int | None = None) -> Sequence[tuple[int, str]]:
        """The key and id of each run whose summary is missing or outdated, longest waiting first."""
        query = _DUE if run_key is None else _DUE.where(runs.c.key == run_key)
        with self._database.reading() as connection:
            rows = connection.execute(query.order_by(summaries.c.due_at.nulls_first()), {"now": time.time()})
            return [(key, run_id) for key, run_id in rows]

    def save_summary(
        self,
        run_key: int,
        version: int,
        status: str,
        due_at: float,
        document: str,
        keys: Mapping[str, float | None],
    ) -> None:
        """`keys` are what the list sorts by. Before `due_at`, only a new status makes the run due again."""
        row = {
            "run_key": run_key,
            "version": version,
            "status": status,
            "due_at": due_at,
            "document": document,
        }
        with self._database.writing() as connection:
            if _lock(connection, run_key):
                upsert(connection, summaries, [row | {name: keys.get(name) for name in SORT_KEYS}])

    def update_findings(
        self, run_key: int, version: int, change: Callable[[str | None], tuple[str, Sequence[Alert]]]
    ) -> None:
        """Replaces the stored findings by `change` of them, and queues its alerts, in one transaction.

        A change that was worked out from an older version of the run than the stored one is not saved.
        """
        with self._database.writing() as connection:
            if not _lock(connection, run_key):
                return
            stored = connection.execute(sa.select(findings).where(findings.c.run_key == run_key)).first()
            document, raised = change(stored.document if stored else None)
            if stored and stored.version > version:
                return
            upsert(connection, findings, [{"run_key": run_key, "version": version, "document": document}])
            for alert in raised:
                row = vars(alert) | {"run_key": run_key, "due_at": time.time()}
                connection.execute(insert_for(connection, alerts).values(row).on_conflict_do_nothing())

    def due_alerts(self) -> list[Alert]:
        """Oldest first. An alert waits for its run's earlier ones, so nothing clears before it opens."""
        earlier = alerts.alias()
        held = sa.exists().where(
            earlier.c.run_key == alerts.c.run_key, earlier.c.id < alerts.c.id, earlier.c.due_at > NOW
        )
        query = sa.select(alerts.c.event_id, alerts.c.payload, alerts.c.tries).where(
            alerts.c.due_at <= NOW, ~held
        )
        with self._database.reading() as connection:
            rows = connection.execute(query.order_by(alerts.c.id).limit(50), {"now": time.time()})
            return [Alert(*row) for row in rows]

    def settle_alert(self, alert: Alert, retry_at: float | None) -> None:
        """Without `retry_at` it was delivered. The row stays, so the event is never queued again."""
        change = alerts.update().where(alerts.c.event_id == alert.event_id)
        with self._database.writing() as connection:
            connection.execute(change.values(due_at=retry_at, tries=alert.tries + 1))


def _lock(connection: sa.Connection, run_key: int) -> bool:
    query = sa.select(runs.c.key).where(runs.c.key == run_key, runs.c.id.is_not(None)).with_for_update()
    return connection.scalar(query) is not None
