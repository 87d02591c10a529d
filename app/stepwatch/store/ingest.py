"""Applies the requests for one run within one transaction: one inbox row, and the state around it."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import msgspec
import numpy as np
import sqlalchemy as sa

from stepwatch.contract.errors import Busy, NoSuchRun, Refusal, RunDeleted, TooLarge
from stepwatch.contract.limits import MAX_METRICS_PER_RUN
from stepwatch.contract.metrics import training_loss_name
from stepwatch.data.run import Event
from stepwatch.data.writes import GPU_ATTEMPT, Finish, Frame, GpuReport, GpuSighting, Report, Write, frames_of
from stepwatch.store import inbox, run_commit, schema
from stepwatch.store.progress import Progress
from stepwatch.store.run_state import HeldStates, RunState
from stepwatch.store.runs import create_run, lock_run, metric_names, was_deleted
from stepwatch.store.statements import Row, insert_for

INBOX_LIMIT_BYTES = 48 * 2**20

# By (run key, creation time), then (name, attempt): a step at or after the series' stored first step. That
# only ever falls, so an entry that another server has outdated costs a needless write and nothing else.
FirstSteps = dict[tuple[str, int], int]
KnownSeries = dict[tuple[int, float], FirstSteps]


@dataclass(frozen=True)
class Outcome:
    refusals: list[Refusal | None]  # One for each request.
    learned: KnownSeries  # To add to the known series once the transaction has committed.
    saved: tuple[Row, RunState] | None = None  # To hold, likewise.


def apply(
    connection: sa.Connection,
    run_id: str,
    requests: Sequence[Sequence[Write]],
    known: KnownSeries,
    held: HeldStates,
    now: float,
) -> Outcome:
    run = lock_run(connection, run_id)
    if run is None and was_deleted(connection, run_id):
        return Outcome([RunDeleted(run_id) for _ in requests], {})
    exists = run is not None
    cache_key = (run["key"], run["created_at"]) if run else (0, 0.0)
    admission = _Admission(connection, run, known.get(cache_key, {}))
    refusals = [admission.check(run_id, writes) for writes in requests]
    accepted = [
        write for writes, no in zip(requests, refusals, strict=True) if no is None for write in writes
    ]
    if all(refusals):
        return Outcome(refusals, {})
    run = run or create_run(connection, run_id, now)
    state = held.take(run)
    payload = _note(connection, run, state, accepted, now)
    _save_series(connection, run["key"], admission.first_steps)
    if admission.added_names:
        names = admission.names if exists else metric_names(connection, run["key"])
        run["loss_metric"] = training_loss_name(names or (), run["declared_loss_metric"])
    run |= {"last_seen": now, "updated_at": now, "version": run["version"] + 1}
    run_commit.save(connection, run, state.take_changes(), payload)
    return Outcome(refusals, {(run["key"], run["created_at"]): admission.first_steps}, (run, state))


class _Admission:
    """Decides on each request before anything is written, and notes series that are new or start earlier."""

    def __init__(self, connection: sa.Connection, run: Row | None, known: FirstSteps) -> None:
        self.first_steps: FirstSteps = {}
        self.names: set[str] | None = None if run else set()
        self.added_names = False
        self._connection, self._run, self._known = connection, run, known
        self._exists = run is not None

    def check(self, run_id: str, writes: Sequence[Write]) -> Refusal | None:
        if not self._exists and writes and isinstance(writes[0], Finish):
            return NoSuchRun(run_id)
        frames = frames_of(writes)
        if frames and self._run and self._run["inbox_bytes"] > INBOX_LIMIT_BYTES:
            return Busy("Values are arriving faster than they can be compacted. Try again shortly.")
        earlier: FirstSteps = {}
        for frame in frames:
            step = int(frame.step.min())
            for name in frame.names:
                key = name, frame.attempt
                if step < self._known.get(key, step + 1) and step < earlier.get(key, step + 1):
                    earlier[key] = step
        if unknown := {
            name for name, attempt in earlier.keys() - self._known.keys() if attempt != GPU_ATTEMPT
        }:
            if self.names is None:
                assert self._run is not None
                self.names = metric_names(self._connection, self._run["key"])
            unknown -= self.names
            if len(self.names) + len(unknown) > MAX_METRICS_PER_RUN:
                return TooLarge(f"A run holds at most {MAX_METRICS_PER_RUN:,} metric names.")
            self.names |= unknown
            self.added_names |= bool(unknown)
        for key, step in earlier.items():
            self.first_steps[key] = min(step, self.first_steps.get(key, step))
        self._exists = True
        return None


def _note(
    connection: sa.Connection, run: Row, state: RunState, writes: Sequence[Write], now: float
) -> bytes | None:
    """Changes `run` and `state`, saves events, and returns the inbox payload if there are values."""
    ranks = {write.rank for write in writes if isinstance(write, Report | Finish) and write.rank is not None}
    progress = Progress(connection, run, state, now, sorted(ranks))
    arrivals: list[Sequence[Frame]] = []
    for write in writes:
        if isinstance(write, Report):
            progress.report(write)
            arrivals.append(write.frames)
        elif isinstance(write, GpuReport):
            arrivals.append(_place_gpus(connection, state, write))
        elif isinstance(write, Event):
            _save_event(connection, run["key"], write)
        else:
            progress.finish(write)
    progress.settle()
    if not (frames := inbox.combine(arrivals)):
        return None
    payload = inbox.pack(frames)
    run |= {"inbox_rows": run["inbox_rows"] + 1, "inbox_bytes": run["inbox_bytes"] + len(payload)}
    return payload


def _save_series(connection: sa.Connection, run_key: int, first_steps: FirstSteps) -> None:
    if not first_steps:
        return
    insert = insert_for(connection, schema.series)
    statement = insert.on_conflict_do_update(
        index_elements=["run_key", "name", "attempt"],
        set_={"first_step": insert.excluded.first_step},
        where=insert.excluded.first_step < schema.series.c.first_step,
    )
    rows = [
        {"run_key": run_key, "name": name, "attempt": attempt, "first_step": step}
        for (name, attempt), step in first_steps.items()
    ]
    connection.execute(statement, rows)


def _save_event(connection: sa.Connection, run_key: int, event: Event) -> None:
    """An event that is the same in every field is a retry."""
    digest = hashlib.blake2b(json.dumps(asdict(event)).encode(), digest_size=16).digest()
    row = {"run_key": run_key, "digest": digest, **asdict(event)}
    connection.execute(insert_for(connection, schema.events).on_conflict_do_nothing(), row)


def _place_gpus(connection: sa.Connection, state: RunState, report: GpuReport) -> list[Frame]:
    """Notes each GPU's latest reading, and returns the frames with the GPUs' slots as ranks."""
    slots = []
    for gpu in report.gpus:
        row = state.gpu(connection, report.node, f"uuid {gpu.uuid}" if gpu.uuid else f"index {gpu.index}")
        if row["latest"] is not None:
            latest = msgspec.json.decode(row["latest"])
            gpu = GpuSighting(row["index"], row["uuid"], row["name"], row["rank"], latest).updated_by(gpu)
        row |= vars(gpu) | {"latest": msgspec.json.encode(gpu.latest).decode()}
        slots.append(row["slot"])
    return [replace(frame, rank=np.array(slots)[frame.rank]) for frame in report.frames]
