"""What the values mean."""

from fastapi import APIRouter, Request, Response

from stepwatch.analytics import Analytics, Diagnosis, analyse, diagnose, rank_table
from stepwatch.server import parameters as p
from stepwatch.server import schemas
from stepwatch.server.findings import current_findings
from stepwatch.server.replies import JsonReply
from stepwatch.server.services import services
from stepwatch.store import RunView

router = APIRouter(prefix="/api/v1/runs/{run_id}", tags=["analysis"])


@router.get("/analytics", response_model=Analytics)
async def get_analytics(
    request: Request, run_id: p.RunId, window: p.Window = 200, at_step: p.AtStep = None, fresh: p.Fresh = True
) -> Response:
    """Progress, speed, ETA, goodput and cost. `unavailable` says why a figure is null."""
    memo = services(request).memo

    def read(view: RunView) -> Response:
        return JsonReply(
            memo.get(view, ("analytics", window, at_step), lambda: analyse(view, window, at_step), fresh)
        )

    return await services(request).read(run_id, read)


@router.get("/ranks", response_model=schemas.Ranks)
async def get_ranks(
    request: Request, run_id: p.RunId, window: p.Window = 200, fresh: p.Fresh = True
) -> Response:
    """Each rank's pace and phases in the window."""
    memo = services(request).memo

    def read(view: RunView) -> Response:
        return JsonReply(
            {"ranks": memo.get(view, ("ranks", window), lambda: rank_table(view, window), fresh)}
        )

    return await services(request).read(run_id, read)


@router.get("/findings", response_model=Diagnosis)
async def get_findings(
    request: Request, run_id: p.RunId, at_step: p.AtStep = None, fresh: p.Fresh = True
) -> Response:
    """The verdict, and what is or was wrong, worst first."""
    shared = services(request)
    if at_step is not None:
        return await shared.read(run_id, lambda view: JsonReply(diagnose(view, at_step)))
    return JsonReply(await shared.in_reader(lambda: current_findings(shared, run_id, fresh)))
