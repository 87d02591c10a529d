"""One consistent view of one run: the only way in which values are read."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from itertools import starmap
from operator import attrgetter
from typing import Any

import msgspec
import sqlalchemy as sa

from stepwatch.contract.config import RunConfig
from stepwatch.contract.errors import NoSuchRun
from stepwatch.contract.limits import MAX_STEP
from stepwatch.contract.metrics import HOST_READINGS
from stepwatch.data.lazy import cached_property
from stepwatch.data.run import Attempt, Event, Gpu, Rank, RunFacts
from stepwatch.data.writes import GPU_ATTEMPT
from stepwatch.store import schema
from stepwatch.store.cache import Cache
from stepwatch.store.columns import StoredColumns
from stepwatch.store.statements import plain_rows
from stepwatch.store.status import STATUS
from stepwatch.store.tile_source import Damage, TileSource


def _of_run(table: sa.Table, *columns: str) -> Any:
    chosen = [table.c[name] for name in columns] if columns else list(table.c)
    return sa.select(*chosen).where(table.c.run_key == sa.bindparam("run_key"))


def _field_names(kind: Any) -> list[str]:
    return [field.name for field in fields(kind)]


_RUN = sa.select(schema.runs, STATUS.label("status")).where(schema.runs.c.id == sa.bindparam("id"))
_SETTINGS = _of_run(schema.settings, "document")
_FINDINGS = _of_run(schema.findings, "document")
_ATTEMPTS = _of_run(schema.attempts).order_by(schema.attempts.c.attempt)
_NAMES = _of_run(schema.series, "name").where(schema.series.c.attempt != GPU_ATTEMPT).distinct()
_FIRST_STEPS = _of_run(schema.series, "attempt", "first_step").where(
    schema.series.c.name == sa.bindparam("name")
)
_RANKS = _of_run(schema.ranks, *_field_names(Rank))
_GPUS = _of_run(schema.gpus, *_field_names(Gpu))
_EVENTS = _of_run(schema.events, *_field_names(Event)).order_by(schema.events.c.id)


class RunView:
    """Implements `stepwatch.data.run.RunReader`. Each part is read when it is first asked for."""

    def __init__(self, connection: sa.Connection, run_id: str, now: float, cache: Cache) -> None:
        run = connection.execute(_RUN, {"id": run_id, "now": now}).first()
        if run is None:
            raise NoSuchRun(run_id)
        self.id = run_id
        self.now = now
        self.key: int = run.key
        self.version: int = run.version  # Rises with every write.
        self.status: str = run.status
        self.created_at: float = run.created_at
        self.updated_at: float = run.updated_at
        self.last_seen: float = run.last_seen
        self.loss_metric: str | None = run.loss_metric
        self._run = run
        self._connection = connection
        self._source = TileSource(connection, run, cache)

    def close(self) -> None:
        """Lets go of what was read. A template keeps the view alive until a garbage collection."""
        for name in ("kept", "everything", "gpu_readings", "_ranks", "_gpus"):
            vars(self).pop(name, None)
        self._source.close()

    @contextmanager
    def before_each_read(self, call: Callable[[], None]) -> Iterator[None]:
        outer, self._source.before_read = self._source.before_read, call
        try:
            yield
        finally:
            self._source.before_read = outer

    def _rows(self, query: Any, **parameters: Any) -> Sequence[Any]:
        return self._connection.execute(query, {"run_key": self.key, **parameters}).all()

    def _plain_rows(self, query: Any) -> Sequence[Any]:
        return plain_rows(self._connection, query, {"run_key": self.key})

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The fields that PUTs really sent."""
        return json.loads(self._rows(_SETTINGS)[0].document)

    @cached_property
    def metrics(self) -> frozenset[str]:
        return frozenset(name for (name,) in self._plain_rows(_NAMES))

    @cached_property
    def attempts(self) -> list[Attempt]:
        rows = [row._asdict() for row in self._rows(_ATTEMPTS)]
        if self.loss_metric is None:
            resume_steps = {row["attempt"]: row["first_step"] for row in rows}
        else:
            resume_steps = {
                attempt: step for attempt, step in self._rows(_FIRST_STEPS, name=self.loss_metric)
            }
        for row in rows:
            del row["run_key"]
        return [Attempt(**row, resume_step=resume_steps.get(row["attempt"])) for row in rows]

    @cached_property
    def facts(self) -> RunFacts:
        return RunFacts(
            id=self.id,
            config=RunConfig.parse(self.settings),
            status=self.status,
            now=self.now,
            stall_after=self._run.stall_after,
            last_seen=self.last_seen,
            step_seen=self._run.step_seen,
            metrics=self.metrics,
            loss_metric=self.loss_metric,
            attempts=self.attempts,
        )

    @cached_property
    def visible_until(self) -> dict[int, int]:
        """For each attempt, its last step that no restart supersedes."""
        visible, last_step = {}, MAX_STEP
        for attempt in reversed(self.attempts):
            visible[attempt.attempt] = last_step
            if attempt.resume_step is not None:
                last_step = min(last_step, attempt.resume_step - 1)
        return visible

    @cached_property
    def kept(self) -> StoredColumns:
        return StoredColumns(self._source, self.visible_until)

    @cached_property
    def everything(self) -> StoredColumns:
        """Superseded values too, by step, rank and attempt."""
        return StoredColumns(self._source, {a.attempt: MAX_STEP for a in self.attempts}, every_attempt=True)

    @cached_property
    def gpu_readings(self) -> StoredColumns:
        return self.of_attempt(GPU_ATTEMPT)

    def of_attempt(self, attempt: int) -> StoredColumns:
        return StoredColumns(self._source, {attempt: MAX_STEP})

    def ranks(self) -> Sequence[Rank]:
        return self._ranks

    def gpus(self) -> Sequence[Gpu]:
        return self._gpus

    def events(self, kind: str | None = None, limit: int | None = None, offset: int = 0) -> Sequence[Event]:
        """Those of one kind, or else all but host readings, which come by the thousand."""
        kinds = schema.events.c.kind
        query = _EVENTS.where(kinds != HOST_READINGS if kind is None else kinds == kind)
        return [Event(*row) for row in self._rows(query.limit(limit).offset(offset))]

    @cached_property
    def _ranks(self) -> list[Rank]:
        return sorted(starmap(Rank, self._plain_rows(_RANKS)), key=attrgetter("attempt", "rank"))

    @cached_property
    def _gpus(self) -> list[Gpu]:
        gpus = [
            Gpu(slot, node, index, uuid, name, rank, msgspec.json.decode(latest))
            for slot, node, index, uuid, name, rank, latest in self._plain_rows(_GPUS)
        ]
        return sorted(gpus, key=attrgetter("node", "index", "slot"))

    def shown_findings(self) -> str | None:
        """The document last given to `Assessments.update_findings`."""
        return next((row.document for row in self._rows(_FINDINGS)), None)

    @property
    def damage(self) -> list[Damage]:
        """What the reads so far had to leave out."""
        return sorted(self._source.damage, key=lambda part: (part.metric or "", part.first_step or 0))
