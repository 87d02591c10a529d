"""The list of runs."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from stepwatch.store.database import Database
from stepwatch.store.schema import runs, settings, summaries, tags
from stepwatch.store.status import STATUS

SORT_COLUMNS: dict[str, sa.ColumnElement[Any]] = {
    "active": runs.c.last_seen,
    "created": runs.c.created_at,
    "name": sa.func.lower(settings.c.name),
    "project": sa.func.lower(settings.c.project),
    "status": STATUS,
    **{
        name: summaries.c[name]
        for name in ("severity", "progress", "eta", "loss", "throughput", "efficiency")
    },
}


@dataclass(frozen=True)
class RunQuery:
    project: str | None = None
    statuses: Sequence[str] = ()
    tags: Sequence[str] = ()  # A run must have them all.
    text: str | None = None  # Each word must be in the id, name, project, tags or notes.
    sort: str = "active"
    descending: bool = True
    limit: int = 100
    offset: int = 0


@dataclass(frozen=True)
class ListedRun:
    id: str
    status: str
    created_at: float
    updated_at: float
    last_seen: float
    version: int
    settings: dict[str, Any]
    summary: str | None  # The document last given to `Assessments.save_summary`.


class Catalog:
    def __init__(self, database: Database) -> None:
        self._database = database

    def search(self, query: RunQuery) -> tuple[list[ListedRun], int]:
        """One page, and how many runs match in all."""
        column = SORT_COLUMNS[query.sort]
        order = (column.desc() if query.descending else column.asc()).nulls_last(), runs.c.key.desc()
        joined: sa.FromClause = runs
        if query.project is not None or query.text or query.sort in ("name", "project"):
            joined = joined.join(settings, settings.c.run_key == runs.c.key)
        if query.sort in summaries.c:
            joined = joined.outerjoin(summaries, summaries.c.run_key == runs.c.key)
        matching = sa.select(runs.c.key).select_from(joined).where(*_conditions(query))
        details = (
            sa.select(
                runs.c.key,
                runs.c.id,
                STATUS.label("status"),
                runs.c.created_at,
                runs.c.updated_at,
                runs.c.last_seen,
            )
            .add_columns(runs.c.version, settings.c.document, summaries.c.document.label("summary"))
            .join_from(runs, settings, settings.c.run_key == runs.c.key)
            .outerjoin(summaries, summaries.c.run_key == runs.c.key)
        )
        now = {"now": time.time()}
        with self._database.reading() as connection:
            total = connection.execute(matching.with_only_columns(sa.func.count()), now).scalar_one()
            keys = connection.scalars(
                matching.order_by(*order).limit(query.limit).offset(query.offset), now
            ).all()
            rows = {row[0]: row for row in connection.execute(details.where(runs.c.key.in_(keys)), now)}
        return [_listed(rows[key]._asdict()) for key in keys], total

    def labels(self) -> tuple[list[str], list[str]]:
        """The projects and the tags in use."""
        alive = sa.select(runs.c.key).where(runs.c.id.is_not(None))
        with self._database.reading() as connection:
            projects = connection.scalars(
                sa.select(settings.c.project).where(settings.c.run_key.in_(alive)).distinct()
            )
            in_use = connection.scalars(sa.select(tags.c.tag).where(tags.c.run_key.in_(alive)).distinct())
            return sorted(projects), sorted(in_use)


def _listed(row: dict[str, Any]) -> ListedRun:
    del row["key"]
    return ListedRun(settings=json.loads(row.pop("document")), **row)


def _conditions(query: RunQuery) -> list[sa.ColumnElement[bool]]:
    conditions: list[sa.ColumnElement[bool]] = [runs.c.id.is_not(None)]
    if query.project is not None:
        conditions.append(settings.c.project == query.project)
    if query.statuses:
        conditions.append(STATUS.in_(query.statuses))
    conditions += [sa.exists().where(tags.c.run_key == runs.c.key, tags.c.tag == tag) for tag in query.tags]
    words = (query.text or "").casefold().split()
    return conditions + [settings.c.search_text.contains(word, autoescape=True) for word in words]
