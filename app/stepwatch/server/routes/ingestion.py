"""What training jobs send. A 200 means that it is durable."""

from fastapi import APIRouter, Request, Response

from stepwatch.data.writes import value_count
from stepwatch.intake.batches import parse_heartbeat, parse_metrics
from stepwatch.intake.gpu import parse_gpu
from stepwatch.intake.notices import parse_event, parse_finish
from stepwatch.server import schemas
from stepwatch.server.parameters import RunId
from stepwatch.server.replies import JsonReply
from stepwatch.server.services import services

router = APIRouter(prefix="/api/v1/runs/{run_id}", tags=["ingestion"])


@router.post("/metrics", response_model=schemas.Accepted, openapi_extra=schemas.METRICS_BODY)
async def post_metrics(request: Request, run_id: RunId) -> Response:
    """One batch or a list of them, as `steps` or `columns`. Creates the run if it is new. Safe to retry."""
    reports = await services(request).bodies.read(request, parse_metrics)
    await services(request).write(run_id, reports)
    return JsonReply({"accepted": value_count(reports)})


@router.post("/gpu", response_model=schemas.Accepted, openapi_extra=schemas.GPU_BODY)
async def post_gpu(request: Request, run_id: RunId) -> Response:
    """One node's NVML readings."""
    report = await services(request).bodies.read(request, parse_gpu)
    await services(request).write(run_id, [report])
    return JsonReply({"accepted": report.readings})


@router.post("/heartbeat", response_model=schemas.Accepted, openapi_extra=schemas.HEARTBEAT_BODY)
async def post_heartbeat(request: Request, run_id: RunId) -> Response:
    """Says that a rank is alive, and what it is doing."""
    report = await services(request).bodies.read(request, lambda body, _: parse_heartbeat(body))
    await services(request).write(run_id, [report])
    return JsonReply({"accepted": 1})


@router.post("/events", response_model=schemas.Accepted, openapi_extra=schemas.EVENT_BODY)
async def post_event(request: Request, run_id: RunId) -> Response:
    """Something that is not a number, such as a checkpoint. A repeat with the same `time` is stored once."""
    event = await services(request).bodies.read(request, parse_event)
    await services(request).write(run_id, [event])
    return JsonReply({"accepted": 1})


@router.post("/finish", response_model=schemas.Accepted, openapi_extra=schemas.FINISH_BODY)
async def post_finish(request: Request, run_id: RunId) -> Response:
    """Ends an attempt, by default the newest."""
    finish = await services(request).bodies.read(request, parse_finish)
    await services(request).write(run_id, [finish])
    return JsonReply({"accepted": 1})
