"""Creating, describing and deleting runs."""

import json
import time
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from stepwatch.contract.config import RunConfig
from stepwatch.contract.errors import NoSuchRun
from stepwatch.contract.metrics import training_loss_name
from stepwatch.data.writes import GPU_ATTEMPT
from stepwatch.store import schema
from stepwatch.store.database import Database
from stepwatch.store.documents import OF_A_RUN
from stepwatch.store.schema import runs
from stepwatch.store.statements import insert_for, upsert
from stepwatch.store.status import stall_after

DEFAULT_PROJECT = "default"

_LOCK = sa.select(runs).where(runs.c.id == sa.bindparam("id")).with_for_update()


def lock_run(connection: sa.Connection, run_id: str) -> dict[str, Any] | None:
    """Its row. Every write to a run holds this lock, so its writes commit in the order of their ids."""
    row = connection.execute(_LOCK, {"id": run_id}).first()
    return None if row is None else row._asdict()


def was_deleted(connection: sa.Connection, run_id: str) -> bool:
    return (
        connection.scalar(sa.select(schema.deleted_runs).where(schema.deleted_runs.c.id == run_id))
        is not None
    )


def create_run(connection: sa.Connection, run_id: str, now: float) -> dict[str, Any]:
    """Its locked row, whether this call or one at the same moment made it."""
    values = {
        **dict.fromkeys(("created_at", "updated_at", "last_seen", "step_seen"), round(now, 3)),
        **dict.fromkeys(("version", "longest_pause", "inbox_rows", "inbox_bytes"), 0),
        "id": run_id,
        "stepping": False,
        "stall_after": stall_after(None, False, 0),
    }
    insert = insert_for(connection, runs).values(values).on_conflict_do_nothing().returning(runs.c.key)
    if (key := connection.scalar(insert)) is not None:
        _save_settings(connection, key, run_id, {})
    return lock_run(connection, run_id) or create_run(connection, run_id, now)


def metric_names(connection: sa.Connection, run_key: int) -> set[str]:
    series = schema.series.c
    query = sa.select(series.name).where(series.run_key == run_key, series.attempt != GPU_ATTEMPT).distinct()
    return set(connection.scalars(query))


def put_run(database: Database, run_id: str, merge: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Replaces the run's settings by `merge` of the stored ones. If that raises, nothing is stored."""
    with database.writing() as connection:
        now = time.time()
        if (run := lock_run(connection, run_id)) is None:
            connection.execute(schema.deleted_runs.delete().where(schema.deleted_runs.c.id == run_id))
            run = create_run(connection, run_id, now)
        query = sa.select(schema.settings.c.document).where(schema.settings.c.run_key == run["key"])
        stored = connection.execute(query).scalar_one()
        settings = merge(json.loads(stored))
        if json.dumps(settings) == stored:
            return
        _save_settings(connection, run["key"], run_id, settings)
        plan = RunConfig.parse(settings).plan
        declared_stall = None if plan.stall_after is None else float(plan.stall_after)
        changes = {
            "updated_at": round(now, 3),
            "version": run["version"] + 1,
            "declared_stall_after": declared_stall,
            "stall_after": stall_after(declared_stall, run["stepping"], run["longest_pause"]),
            "declared_loss_metric": plan.loss_metric,
            "loss_metric": training_loss_name(metric_names(connection, run["key"]), plan.loss_metric),
        }
        connection.execute(runs.update().where(runs.c.key == run["key"]).values(changes))


def _save_settings(connection: sa.Connection, run_key: int, run_id: str, settings: dict[str, Any]) -> None:
    name, project = settings.get("name") or run_id, settings.get("project") or DEFAULT_PROJECT
    tags = settings.get("tags", [])
    # Folded here, since the two databases fold case differently outside ASCII.
    search_text = "\n".join([run_id, name, project, *tags, settings.get("notes", "")[:2000]]).casefold()
    row = {"run_key": run_key, "name": name, "project": project, "search_text": search_text}
    upsert(connection, schema.settings, [row | {"document": json.dumps(settings)}])
    connection.execute(schema.tags.delete().where(schema.tags.c.run_key == run_key))
    if tags:
        connection.execute(schema.tags.insert(), [{"run_key": run_key, "tag": tag} for tag in tags])


def delete_run(database: Database, run_id: str) -> None:
    """The run is gone at once. Its rows are purged in the background, in short transactions."""
    with database.writing() as connection:
        if (run := lock_run(connection, run_id)) is None:
            raise NoSuchRun(run_id)
        connection.execute(runs.update().where(runs.c.key == run["key"]).values(id=None))
        documents = schema.documents.c
        its_own = documents.kind.startswith(OF_A_RUN) & (documents.key == run_id)
        connection.execute(schema.documents.delete().where(its_own))
        connection.execute(
            insert_for(connection, schema.deleted_runs).values(id=run_id).on_conflict_do_nothing()
        )
