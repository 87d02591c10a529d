"""A run's page, one rank's page, and the panels and charts that they refresh."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Path, Query, Request, Response

from stepwatch import figures
from stepwatch.analytics import Diagnosis
from stepwatch.contract.errors import Invalid, NoSuchRun
from stepwatch.contract.limits import MAX_RANK
from stepwatch.server import parameters as p
from stepwatch.server.findings import current_findings
from stepwatch.server.pages import panels
from stepwatch.server.pages.assets import PLOTLY_PATH
from stepwatch.server.pages.panels import RunPanels
from stepwatch.server.pages.query import Viewed
from stepwatch.server.rendering import compressed, page
from stepwatch.server.replies import JsonReply, encode
from stepwatch.server.services import services
from stepwatch.store import RunView

router = APIRouter()

Panel = Literal[
    "heading", "sections", "progress", "figures", "goodput", "ranks", "rank", "gpus", "updates", "events",
    "config", "metrics", "verdict", "findings",
]  # fmt: skip


async def _run_page(request: Request, run_id: str, template: str, rank: int | None = None) -> Response:
    def read(view: RunView) -> Response:
        if rank is not None and all(known.rank != rank for known in view.ranks()):
            return page(request, "missing.html", 404, what=f"Run {run_id} has no rank {rank}.")
        run = RunPanels(view, services(request).memo)
        return page(request, template, run=run, rank=rank, plotly=PLOTLY_PATH)

    try:
        return await services(request).read(run_id, read)
    except (NoSuchRun, Invalid):
        return page(request, "missing.html", 404, what=f"There is no run called {run_id[:128]}.")


@router.get("/runs/{run_id}")
async def run_page(request: Request, run_id: str) -> Response:
    return await _run_page(request, run_id, "run.html")


@router.get("/runs/{run_id}/ranks/{rank}")
async def rank_page(request: Request, run_id: str, rank: Annotated[int, Path(ge=0, le=MAX_RANK)]) -> Response:
    return await _run_page(request, run_id, "rank.html", rank)


@router.get("/ui/runs/{run_id}/pulse")
async def pulse(request: Request, run_id: str) -> Response:
    """All that a page asks for while nothing changes."""
    return await services(request).read(
        run_id, lambda view: JsonReply({"stamp": panels.stamp(view), "now": view.now})
    )


@router.get("/ui/runs/{run_id}/charts/{name}")
async def chart(request: Request, run_id: str, name: str, viewport: Viewed, fresh: bool = False) -> Response:
    if name not in figures.CHARTS:
        raise Invalid(f"The chart must be one of {', '.join(figures.CHARTS)}.")

    def read(view: RunView) -> Response:
        run = RunPanels(view, services(request).memo, fresh)
        spikes = [f for f in panels.stored_findings(view) if f.kind == "loss_spike"] if name == "loss" else []

        def draw() -> bytes:
            drawn = figures.draw(view, name, viewport, lambda: run.analytics, spikes)
            return encode(vars(drawn) | {"damaged": view.damage})

        # Plain metrics are cheap, and so many that they would push costly results out of the memo.
        key = "chart", name, viewport, tuple(spike.evidence.get("peak_step") for spike in spikes)
        body = draw() if name == "metric" and viewport.rank is None else run.shared(key, draw)
        return compressed(request, JsonReply(body))

    return await services(request).read(run_id, read)


@router.get("/ui/runs/{run_id}/panels/{name}")
async def panel(
    request: Request,
    run_id: str,
    name: Panel,
    fresh: bool = False,
    sort: Annotated[str, Query(max_length=30)] = "-work_time",
    page_number: Annotated[int, Query(alias="page", ge=1, le=MAX_RANK)] = 1,
    node: p.Label | None = None,
    rank: p.OneRank = None,
    q: p.Label = "",
) -> Response:
    shared, template = services(request), f"panels/{name}.html"
    if name in ("verdict", "findings"):
        diagnosis = await shared.in_reader(lambda: current_findings(shared, run_id, fresh))
        return page(request, template, rank=rank, **about_findings(run_id, diagnosis))
    sort = sort if sort.removeprefix("-") in panels.RANK_COLUMNS else "-work_time"
    choices = {"sort": sort, "page": page_number, "node": node, "rank": rank, "q": q}
    return await shared.read(
        run_id, lambda view: page(request, template, run=RunPanels(view, shared.memo, fresh), **choices)
    )


def about_findings(run_id: str, diagnosis: Diagnosis) -> dict[str, Any]:
    links = {"chart_link": panels.chart_link, "naming": panels.naming, "run_id": run_id}
    return {"diagnosis": diagnosis, "leading": panels.leading(diagnosis), **links}
