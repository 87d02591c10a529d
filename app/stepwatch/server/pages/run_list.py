"""The list of runs."""

import json
import time
from typing import Any

from fastapi import APIRouter, Request, Response

from stepwatch.contract.limits import MAX_LABEL_LENGTH
from stepwatch.contract.metrics import END_STATUSES, LIVE_STATUSES
from stepwatch.figures.comparison import MOST_RUNS
from stepwatch.server.pages.assets import PLOTLY_PATH
from stepwatch.server.pages.headline import BASES
from stepwatch.server.rendering import page
from stepwatch.server.services import services
from stepwatch.store.catalog import SORT_COLUMNS, ListedRun, RunQuery
from stepwatch.store.runs import DEFAULT_PROJECT

router = APIRouter()

RUNS_PER_PAGE = 50
SPARK_WIDTH, SPARK_HEIGHT = 88, 24
DEFAULT_SORT = "-created"  # Sorted by activity, live runs would trade places under the pointer.


def _sparkline(values: list[float | None]) -> str:
    """An SVG path. The first value may be huge, so it does not set the scale."""
    finite = [value / 2 for value in values if value is not None]
    if not finite:
        return ""
    low, high = min(finite), max(finite)
    if len(finite) > 8:
        high = min(high, low + 3 * (max(finite[1:]) - low))
    path, pen = [], "M"
    for place, value in enumerate(values):
        if value is None:
            pen = "M"
            continue
        height = min((value / 2 - low) / (high - low), 1) if high > low else 0.5
        x = 2 + (SPARK_WIDTH - 4) * place / max(len(values) - 1, 1)
        path.append(f"{pen}{x:.1f} {2 + (SPARK_HEIGHT - 4) * (1 - height):.1f}" + "h0" * (pen == "M"))
        pen = "L"
    return "".join(path)


def _row(run: ListedRun) -> dict[str, Any]:
    summary = json.loads(run.summary) if run.summary else None
    return {
        **{"id": run.id, "status": run.status, "last_seen": run.last_seen, "summary": summary},
        "name": run.settings.get("name") or run.id,
        "project": run.settings.get("project") or DEFAULT_PROJECT,
        "tags": run.settings.get("tags", []),
        "sparkline": _sparkline(summary["sparkline"]) if summary else "",
    }


def _listing(request: Request) -> dict[str, Any]:
    """A mistyped address still shows a list, so odd choices fall back to the defaults."""
    catalog = services(request).store.catalog
    chosen = {
        name: request.query_params.get(name, "").replace("\0", "")[:MAX_LABEL_LENGTH]
        for name in ("q", "project", "tag", "status", "sort", "page")
    }
    sort = chosen["sort"] if chosen["sort"].removeprefix("-") in SORT_COLUMNS else DEFAULT_SORT
    number = max(1, int(chosen["page"])) if chosen["page"].isdecimal() and len(chosen["page"]) < 7 else 1

    def search() -> tuple[list[ListedRun], int]:
        statuses, tags = ([chosen[name]] if chosen[name] else [] for name in ("status", "tag"))
        order = sort.removeprefix("-"), sort.startswith("-")
        window = RUNS_PER_PAGE, (number - 1) * RUNS_PER_PAGE
        return catalog.search(
            RunQuery(chosen["project"] or None, statuses, tags, chosen["q"], *order, *window)
        )

    runs, total = search()
    if total and not runs:
        number = -(-total // RUNS_PER_PAGE)
        runs, total = search()
    projects, tags = catalog.labels()
    return {
        **{"runs": [_row(run) for run in runs], "total": total, "page": number, "size": RUNS_PER_PAGE},
        **{"chosen": chosen, "sort": sort, "projects": projects, "tags": tags, "bases": BASES},
        "statuses": (*LIVE_STATUSES, *reversed(END_STATUSES)),
        "most_compared": MOST_RUNS,
        "address": services(request).settings.url,
    }


@router.get("/")
def list_page(request: Request) -> Response:
    return page(request, "runs.html", plotly=PLOTLY_PATH, **_listing(request))


@router.get("/ui/pulse")
async def pulse() -> dict[str, Any]:
    """Any run may have changed, so the list is always due."""
    return {"stamp": str(now := time.time()), "now": now}


@router.get("/ui/panels/runs")
def list_panel(request: Request) -> Response:
    return page(request, "panels/runs.html", **_listing(request))
