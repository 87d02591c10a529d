"""Several runs side by side."""

import math
import time
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, Query, Request, Response

from stepwatch.contract.errors import Invalid, NoSuchRun
from stepwatch.figures import comparison
from stepwatch.figures.canvas import SERIES
from stepwatch.figures.viewport import Frame, Viewport
from stepwatch.server import parameters as p
from stepwatch.server.pages import panels, settings
from stepwatch.server.pages.assets import PLOTLY_PATH
from stepwatch.server.pages.headline import money
from stepwatch.server.pages.panels import RunPanels
from stepwatch.server.pages.query import Viewed
from stepwatch.server.rendering import compressed, page
from stepwatch.server.replies import JsonReply
from stepwatch.server.services import services

router = APIRouter()

T = TypeVar("T")
Runs = Annotated[list[p.Label], Query(alias="run", min_length=1, max_length=comparison.MOST_RUNS)]


async def _each(
    request: Request, ids: list[str], work: Callable[[RunPanels], T], fresh: bool = False
) -> list[T]:
    """One run at a time, so that a comparison holds one reader and one connection."""
    shared = services(request)
    return [await shared.read(each, lambda view: work(RunPanels(view, shared.memo, fresh))) for each in ids]


def _label(run: RunPanels, ids: list[str]) -> dict[str, Any]:
    return {"id": run.id, "name": run.name, "status": run.status, "hue": SERIES[ids.index(run.id)]}


@router.get("/compare")
async def compare_page(request: Request) -> Response:
    ids = list(dict.fromkeys(request.query_params.getlist("run")))
    if not 0 < len(ids) <= comparison.MOST_RUNS:
        what = f"Tick 2 to {comparison.MOST_RUNS} runs in the list, then choose Compare."
        return page(request, "missing.html", 422 if ids else 200, title="Choose runs to compare", what=what)
    try:
        runs = await _each(request, ids, lambda run: _label(run, ids))
    except (NoSuchRun, Invalid) as refusal:
        return page(request, "missing.html", 404, what=str(refusal))
    return page(request, "compare.html", ids=ids, runs=runs, plotly=PLOTLY_PATH)


@router.get("/ui/compare/pulse")
async def pulse(request: Request, ids: Runs) -> Response:
    stamps = await _each(request, ids, lambda run: panels.stamp(run.view))
    return JsonReply({"stamp": " ".join(stamps), "now": time.time()})


@router.get("/ui/compare/charts/{name}")
async def chart(
    request: Request, name: Literal["loss", "throughput", "metric"], ids: Runs, viewport: Viewed
) -> Response:
    def survey(run: RunPanels) -> tuple[float, bool | None]:
        frame = Frame(run.view, Viewport())
        # A run of fewer than two steps has no throughput, so it has no say in the unit.
        return frame.ended - frame.began, "tokens" in run.view.metrics if frame.range else None

    durations, have_tokens = zip(*await _each(request, ids, survey), strict=True)
    by_tokens = True in have_tokens and False not in have_tokens
    axis, damaged = comparison.axis_for(durations, viewport), []

    def read(run: RunPanels) -> comparison.Curve:
        frame = Frame(run.view, viewport, axis)
        curve = comparison.curve_of(frame, name, run.name, ids.index(run.id), by_tokens)
        damaged.extend(run.view.damage)
        return curve

    curves = await _each(request, ids, read)
    note = ("Tokens a second" if by_tokens else "Samples a second") if name == "throughput" else ""

    def reply() -> Response:
        drawn = comparison.overlay(name, curves, viewport, axis, note)
        return compressed(request, JsonReply(vars(drawn) | {"damaged": damaged}))

    return await services(request).in_reader(reply)


@router.get("/ui/compare/panels/{name}")
async def panel(
    request: Request,
    name: Literal["figures", "reach", "config", "metrics"],
    ids: Runs,
    fresh: bool = False,
    target: Annotated[str, Query(max_length=40)] = "",
    q: p.Label = "",
) -> Response:
    def column(run: RunPanels) -> dict[str, Any]:
        own = _label(run, ids)
        if name == "figures":
            return own | {"figures": run.headline, "analytics": run.analytics}
        if name == "reach":
            descent = run.shared("descent", lambda: comparison.Descent.of(run.view))
            return own | {"descent": descent, "price": run.view.facts.config.plan.cost_per_hour}
        if name == "config":
            return own | {"settings": settings.declared(run.view.settings)}
        return own | {"metrics": run.view.metrics - {run.view.loss_metric}}

    runs = await _each(request, ids, column, fresh)

    def render() -> Response:
        context: dict[str, Any] = {}
        if name == "reach":
            context = {"target": _target(target, [run["descent"].best for run in runs]), "money": money}
        elif name == "config":
            fields = sorted({field for run in runs for field in run["settings"]}, key=panels.natural)
            differing = [f for f in fields if len({run["settings"].get(f) for run in runs}) > 1]
            context = {"differing": differing, "same": len(fields) - len(differing)}
        elif name == "metrics":
            context["grouped"] = panels.grouped({metric for run in runs for metric in run["metrics"]}, q)
        return page(request, f"panels/compare_{name}.html", runs=runs, q=q, **context)

    return await services(request).in_reader(render)


def _target(typed: str, bests: list[float | None]) -> float | None:
    """The loss that was typed, else the lowest that every run has reached."""
    try:
        if math.isfinite(target := float(typed)):
            return target
    except ValueError:
        pass
    return max((best for best in bests if best is not None), default=None)
