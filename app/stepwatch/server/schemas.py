"""The shapes of bodies and replies, for the OpenAPI document. `stepwatch.intake` does the validating."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import TypeAdapter

from stepwatch.analytics import RankRow
from stepwatch.contract.config import SECTIONS, STRATEGIES, AsyncSgd, Distributed, Plan, Training
from stepwatch.contract.limits import MAX_LABEL_LENGTH, MAX_RANK, MAX_STEP, MAX_TAGS
from stepwatch.contract.metrics import END_STATUSES, GPU_FIELDS
from stepwatch.data.run import Attempt, Event
from stepwatch.server.summary import Summary
from stepwatch.store.tile_source import Damage

Schema = dict[str, Any]


@dataclass
class Problem:
    detail: str


@dataclass
class Accepted:
    accepted: int


@dataclass
class Health:
    status: Literal["ok"]


@dataclass
class Deleted:
    deleted: str


@dataclass
class RunHeading:
    id: str
    name: str
    project: str
    tags: list[str]
    notes: str
    params: dict[str, Any]
    plan: Plan
    training: Training | None
    distributed: Distributed | None
    async_sgd: AsyncSgd | None
    declared: tuple[str, ...]
    status: str
    created_at: float
    updated_at: float
    last_seen: float
    version: int


@dataclass
class Run(RunHeading):
    attempts: list[Attempt]
    metrics: list[str]
    loss_metric: str | None


@dataclass
class RunInList(RunHeading):
    summary: Summary | None


@dataclass
class RunList:
    runs: list[RunInList]
    total: int


@dataclass
class Events:
    events: list[Event]


@dataclass
class Values:
    step: list[int]
    rank: list[int]
    attempt: list[int]
    time: list[float | None]
    value: list[float | Literal["NaN", "Infinity", "-Infinity"]]
    next: str | None
    damaged: list[Damage]


@dataclass
class Series:
    metric: str
    count: int
    step: list[int]
    time: list[float | None]
    mean: list[float | None]
    min: list[float | None]
    max: list[float | None]
    non_finite: list[int]


@dataclass
class SeriesList:
    series: list[Series]
    damaged: list[Damage]


@dataclass
class GpuHistory:
    node: str
    index: int
    uuid: str | None
    name: str | None
    rank: int | None
    latest: dict[str, float | str | None]
    series: dict[str, list[float | None]]


@dataclass
class Gpus:
    gpus: list[GpuHistory]
    damaged: list[Damage]


@dataclass
class Ranks:
    ranks: list[RankRow]


PROBLEMS: dict[int | str, Schema] = {
    "4XX": {
        "model": Problem,
        "description": "Refused, and nothing was stored. `detail` names the field and cause.",
    },
    503: {"model": Problem, "description": "The database is away. Try again after `Retry-After`."},
}


def _object(required: tuple[str, ...] = (), more: Schema | bool = False, **properties: Any) -> Schema:
    schema = {"type": "object", "properties": properties, "additionalProperties": more}
    return schema | ({"required": list(required)} if required else {})


def _array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _body(schema: Schema, example: Any) -> Schema:
    return {
        "requestBody": {
            "required": True,
            "content": {"application/json": {"schema": schema, "example": example}},
        }
    }


_STEP = {"type": "integer", "minimum": 0, "maximum": MAX_STEP}
_RANK = {"type": "integer", "minimum": 0, "maximum": MAX_RANK}
_LABEL = {"type": "string", "maxLength": MAX_LABEL_LENGTH}
_TEXT = {"type": "string"}
_TIME = {"type": ["number", "string", "null"], "description": "Unix seconds or milliseconds, or ISO 8601."}
_VALUE = {
    "type": ["number", "string", "boolean", "null"],
    "description": "A number, NaN and Infinity included.",
}
_SENDER = {"rank": _RANK, "node": _LABEL, "attempt": _STEP, "phase": _LABEL, "phase_age": {"type": "number"}}
_BATCH = _object(
    (),
    False,
    **_SENDER,
    stage=_RANK,
    heartbeat_step=_STEP,
    steps=_array(_object(("step",), _VALUE, step=_STEP, time=_TIME)),
    columns=_object(("step",), _array(_VALUE), step=_array(_STEP), time=_array(_TIME)),
) | {"oneOf": [{"required": ["steps"]}, {"required": ["columns"]}]}
_SECTIONS = {name: TypeAdapter(kind).json_schema() for name, kind in SECTIONS.items()}
_SECTIONS["distributed"]["properties"]["strategy"]["enum"] = list(STRATEGIES)
_SECTIONS["distributed"]["properties"]["rank"] = _RANK
_READING = _object(
    ("index",),
    False,
    **{"index": _RANK, "time": _TIME, "uuid": _LABEL, "name": _LABEL, "rank": _RANK},
    **{field: {"type": ["number", "null"]} for field in GPU_FIELDS},
)

RUN_BODY = _body(
    _object(
        (),
        False,
        **{"name": _LABEL, "project": _LABEL, "notes": _TEXT, "params": {"type": "object"}},
        tags=_array(_LABEL) | {"maxItems": MAX_TAGS},
        **{name: schema | {"additionalProperties": False} for name, schema in _SECTIONS.items()},
    ),
    {"name": "gpt2-small", "plan": {"total_steps": 20000, "batch_size": 32}},
)
METRICS_BODY = _body(
    {"anyOf": [_BATCH, _array(_BATCH)]}, {"steps": [{"step": 100, "loss": 2.31, "samples": 32}]}
)
GPU_BODY = _body(
    _object(("readings",), node=_LABEL, readings=_array(_READING)),
    {"node": "gpu-07", "readings": [{"index": 0, "utilization_pct": 97}]},
)
HEARTBEAT_BODY = _body(
    _object((), False, **_SENDER, step=_STEP), {"step": 100, "phase": "data", "phase_age": 0.1}
)
EVENT_BODY = _body(
    _object(("kind",), kind=_LABEL, time=_TIME, step=_STEP, rank=_RANK, node=_LABEL, message=_TEXT),
    {"kind": "checkpoint", "step": 100},
)
FINISH_BODY = _body(
    _object(status={"enum": list(END_STATUSES)}, attempt=_STEP, rank=_RANK, time=_TIME, error=_TEXT),
    {"status": "finished"},
)
