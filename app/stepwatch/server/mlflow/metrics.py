"""MLflow's metrics, sorted into training values, GPU readings and host readings."""

import hashlib
import json
import math
import re
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from stepwatch.contract.limits import MAX_METRIC_NAME_LENGTH, MAX_STEP, check_integer, check_metric_name
from stepwatch.contract.metrics import HOST_READINGS
from stepwatch.contract.scalars import parse_number, parse_time, spell_number
from stepwatch.data.run import Event
from stepwatch.data.writes import Write
from stepwatch.intake.batches import parse_metrics
from stepwatch.intake.body import check_list, check_object
from stepwatch.intake.gpu import parse_gpu
from stepwatch.store import Store
from stepwatch.store.documents import OF_A_RUN, Document

NO_STEP_SUFFIX = " (no step)"
REMEMBERED_REQUESTS = 8
LEAST_PERCENT_FOR_TOTAL = 10  # Percentages have one decimal, so a total worked out from this is within 0.5%.

_GPU_FIELDS = (
    "utilization_percentage",
    "memory_usage_megabytes",
    "memory_usage_percentage",
    "power_usage_watts",
    "power_usage_percentage",
)
_GPU = re.compile(rf"system/(?:(.+)/)?gpu_(\d{{1,6}})_({'|'.join(_GPU_FIELDS)})")
_HOST = re.compile(r"system/(?:.+/)?(cpu_utilization|system_memory|disk|network)_\w*(percentage|megabytes)")


@dataclass(frozen=True)
class Logged:
    name: str
    value: float
    time: float
    step: int


def whole_number(field: str, value: Any) -> int:
    """Protobuf's JSON may put a 64-bit integer in quotes."""
    return check_integer(field, value if isinstance(value, int) else parse_number(field, value), -MAX_STEP)


def stored_name(key: Any) -> str:
    return f"{key}_" if key in ("step", "time") else check_metric_name(key)


def parse(entries: Any) -> list[Logged]:
    return [
        Logged(
            name=(name := stored_name(check_object("Each of metrics", entry).get("key"))),
            value=parse_number(name, entry.get("value", 0)),
            time=parse_time("timestamp", entry.get("timestamp") or time.time()),
            step=whole_number("step", entry.get("step") or 0),
        )
        for entry in check_list("metrics", entries)
    ]


def record(store: Store, run_id: str, attempt: int, logged: list[Logged]) -> None:
    gpu = [entry for entry in logged if _GPU.fullmatch(entry.name)]
    host = [entry for entry in logged if _HOST.fullmatch(entry.name)]
    system = {entry.name for entry in (*gpu, *host)}
    writes = [*_gpu_reports(gpu), *_host_events(host)]
    if training := [entry for entry in logged if entry.name not in system]:
        placed = _with_steps(store, run_id, attempt, training)
        rows = [{"step": entry.step, "time": entry.time, entry.name: entry.value} for entry in placed]
        writes += parse_metrics({"attempt": attempt, "steps": rows}, time.time())
    store.write(run_id, writes).result()


def _gpu_reports(logged: list[Logged]) -> list[Write]:
    samples: dict[tuple[str, int, float], dict[str, float]] = defaultdict(dict)
    for entry in logged:
        if (match := _GPU.fullmatch(entry.name)) and math.isfinite(entry.value):
            samples[match[1] or "", int(match[2]), entry.time][match[3]] = entry.value
    by_node = defaultdict(list)
    for (node, index, moment), sample in samples.items():
        utilization, megabytes, memory_percent, watts, power_percent = map(sample.get, _GPU_FIELDS)
        used = None if megabytes is None else round(megabytes * 1e6, 0)
        by_node[node].append(
            {"index": index, "time": moment, "utilization_pct": utilization}
            | {"memory_used_bytes": used, "memory_total_bytes": _total(used, memory_percent)}
            | {"power_w": watts, "power_limit_w": _total(watts, power_percent)}
        )
    return [
        parse_gpu({"node": node, "readings": readings}, time.time()) for node, readings in by_node.items()
    ]


def _total(part: float | None, percent: float | None) -> float | None:
    return (
        None
        if part is None or percent is None or percent < LEAST_PERCENT_FOR_TOTAL
        else round(part / percent * 100, 0)
    )


def _host_events(logged: list[Logged]) -> list[Write]:
    samples: dict[float, dict[str, float | str]] = defaultdict(dict)
    for entry in logged:
        samples[entry.time][entry.name] = spell_number(entry.value)
    return [Event(HOST_READINGS, moment, message=json.dumps(sample)) for moment, sample in samples.items()]


def _with_steps(store: Store, run_id: str, attempt: int, logged: list[Logged]) -> list[Logged]:
    """Gives each value a step of its own, though MLflow sends 0 for a step that was left out.

    A metric that only ever has step 0 is counted: 0, 1, 2. Once it has real steps, an attempt's first 0 is
    one of them, and any other value with no step is counted under a second name.
    """
    documents = store.documents(f"{OF_A_RUN}mlflow steps")
    stepped = (documents.get(run_id) or {}).get("stepped", {})
    if all(entry.step > 0 and stepped.get(entry.name) == attempt for entry in logged):
        return logged
    request = hashlib.sha256(repr(logged).encode()).hexdigest()[:16]
    placing = _Placing(attempt)
    documents.update(run_id, lambda state: placing.place(state or {}, request, logged))
    copies = []
    for name, count in placing.overtaken.items():  # Real steps are about to overwrite the counted ones.
        with store.read(run_id) as view:
            points = view.kept.points(name, 0, count - 1, rank=0)
        stored = zip(points.value.tolist(), points.time.tolist(), points.step.tolist(), strict=True)
        copies += [Logged(_second_name(name), *row) for row in stored]
    return copies + placing.placed


def _second_name(name: str) -> str:
    return name[: MAX_METRIC_NAME_LENGTH - len(NO_STEP_SUFFIX)] + NO_STEP_SUFFIX


class _Placing:
    """The state is `counted` (name: values so far), `stepped` (name: the last attempt with a real step),
    and `recent`: for the last few requests, their names' state before them, so that a retry is placed alike.
    """

    def __init__(self, attempt: int) -> None:
        self.placed: list[Logged] = []
        self.overtaken: dict[str, int] = {}
        self._attempt = attempt

    def place(self, state: Document, request: str, logged: list[Logged]) -> Document:
        counted, stepped, recent = (state.get(part, {}) for part in ("counted", "stepped", "recent"))
        if request in recent:
            counted, stepped = json.loads(recent[request])
            self._place(counted, stepped, logged)
            self.overtaken = {}
            return state
        names = {name for entry in logged for name in (entry.name, _second_name(entry.name))}
        before = [{name: part[name] for name in names & part.keys()} for part in (counted, stepped)]
        recent = dict([*recent.items(), (request, json.dumps(before))][-REMEMBERED_REQUESTS:])
        self._place(counted, stepped, logged)
        return {"counted": counted, "stepped": stepped, "recent": recent}

    def _place(self, counted: dict[str, int], stepped: dict[str, int], logged: list[Logged]) -> None:
        for entry in logged:
            name, step = entry.name, entry.step
            if step > 0 or (step == 0 and stepped.get(name, self._attempt) != self._attempt):
                if (count := counted.pop(name, 0)) > 1:
                    self._move_aside(name, count, counted)
                stepped[name] = self._attempt
            else:
                name = _second_name(name) if name in stepped else name
                step = counted.get(name, 0)
                counted[name] = step + 1
            self.placed.append(Logged(name, entry.value, entry.time, step))

    def _move_aside(self, name: str, count: int, counted: dict[str, int]) -> None:
        self.overtaken[name] = count
        counted[_second_name(name)] = count
        self.placed += [
            Logged(_second_name(name), e.value, e.time, e.step) for e in self.placed if e.name == name
        ]
