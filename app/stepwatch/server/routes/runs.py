"""Runs: declaring, listing, describing and deleting them."""

from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Query, Request, Response

from stepwatch.contract.config import RunConfig
from stepwatch.contract.errors import Invalid
from stepwatch.contract.limits import MAX_TAGS
from stepwatch.intake.settings import merge_settings, parse_settings
from stepwatch.server import schemas
from stepwatch.server.parameters import Label, RunId
from stepwatch.server.replies import JsonReply
from stepwatch.server.services import services
from stepwatch.store import RunView, Store
from stepwatch.store.catalog import SORT_COLUMNS, ListedRun, RunQuery
from stepwatch.store.runs import DEFAULT_PROJECT

router = APIRouter(prefix="/api/v1/runs", tags=["runs"])

MAX_RUNS_PER_PAGE = 1000
Status = Literal["running", "stalled", "lost", "finished", "preempted", "failed", "imported", ""]


def _heading(run: RunView | ListedRun) -> dict[str, Any]:
    return {
        "id": run.id,
        "name": run.settings.get("name") or run.id,
        "project": run.settings.get("project") or DEFAULT_PROJECT,
        "tags": run.settings.get("tags", []),
        "notes": run.settings.get("notes", ""),
        "params": run.settings.get("params", {}),
        **vars(RunConfig.parse(run.settings)),
        "status": run.status,
        "created_at": run.created_at,
        "updated_at": run.updated_at,
        "last_seen": run.last_seen,
        "version": run.version,
    }


def describe(view: RunView) -> schemas.Run:
    return schemas.Run(
        **_heading(view), attempts=view.attempts, metrics=sorted(view.metrics), loss_metric=view.loss_metric
    )


def _described(store: Store, run_id: str) -> Response:
    with store.read(run_id) as view:
        return JsonReply(describe(view))


@router.get("", response_model=schemas.RunList)
def list_runs(
    request: Request,
    project: Label | None = None,
    status: Annotated[list[Status] | None, Query(max_length=10, description="Any of these.")] = None,
    tag: Annotated[list[Label] | None, Query(max_length=MAX_TAGS, description="All of these.")] = None,
    q: Annotated[Label | None, Query(description="Words in the id, name, project, tags or notes.")] = None,
    sort: Annotated[str, Query(description="With `-` in front, descending.", max_length=20)] = "-active",
    limit: Annotated[int, Query(ge=0, le=MAX_RUNS_PER_PAGE)] = 100,
    offset: Annotated[int, Query(ge=0, le=2**31)] = 0,
) -> Response:
    """Runs, most recently active first. `summary` is worked out in the background, so it can lag."""
    if (column := sort.removeprefix("-")) not in SORT_COLUMNS:
        raise Invalid(f"sort must be one of {', '.join(SORT_COLUMNS)}.")
    statuses, tags = [word for word in status or () if word], [word for word in tag or () if word]
    query = RunQuery(project or None, statuses, tags, q, column, sort.startswith("-"), limit, offset)
    runs, total = services(request).store.catalog.search(query)
    rows = [_heading(run) | {"summary": run.summary and msgspec.Raw(run.summary)} for run in runs]
    return JsonReply({"runs": rows, "total": total})


@router.put("/{run_id}", response_model=schemas.Run, openapi_extra=schemas.RUN_BODY)
async def put_run(request: Request, run_id: RunId) -> Response:
    """Creates the run, or merges these fields into it: objects merge, lists replace and null resets."""
    store = services(request).store
    given = await services(request).bodies.read(request, lambda body, _: parse_settings(body))

    def put() -> Response:
        store.put_run(run_id, lambda stored: merge_settings(stored, given))
        return _described(store, run_id)

    return await services(request).in_editor(put)


@router.get("/{run_id}", response_model=schemas.Run)
def get_run(request: Request, run_id: RunId) -> Response:
    return _described(services(request).store, run_id)


@router.delete("/{run_id}", response_model=schemas.Deleted)
async def delete_run(request: Request, run_id: RunId) -> Response:
    """Removes the run and its data. Later writes to it get 410, until a PUT starts it again."""
    await services(request).in_editor(lambda: services(request).store.delete_run(run_id))
    return JsonReply({"deleted": run_id})
