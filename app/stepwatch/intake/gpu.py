"""GPU readings."""

import math
from typing import Any

import numpy as np

from stepwatch.contract.errors import Invalid, TooLarge
from stepwatch.contract.limits import MAX_BATCH_VALUES, check_integer, check_text, shown
from stepwatch.contract.metrics import GPU_FIELDS
from stepwatch.contract.scalars import parse_number, parse_time
from stepwatch.data.writes import GPU_ATTEMPT, GpuReport, GpuSighting
from stepwatch.intake.batches import build_frames, check_rank
from stepwatch.intake.body import check_list, check_object, optional

MAX_READINGS = MAX_BATCH_VALUES // len(GPU_FIELDS)
MAX_GPUS_PER_BODY = 4096

_READING_FIELDS = ("index", "time", "uuid", "name", "rank", *GPU_FIELDS)
_WHOLE_FIELDS = ("throttle_reasons", "ecc_uncorrected")


def parse_gpu(body: Any, now: float) -> GpuReport:
    given = check_object("The body", body, ("node", "readings"))
    readings = check_list("readings", given.get("readings"))
    if len(readings) > MAX_READINGS:
        raise TooLarge(f"readings has more than {MAX_READINGS:,} entries. Send it in parts.")
    gpus: dict[str | int, GpuSighting] = {}
    positions: dict[str | int, int] = {}
    owners, rows = [], []
    for number, reading in enumerate(readings):
        gpu = _sighting(reading, f"readings[{number}]", now)
        key = gpu.uuid or gpu.index
        gpus[key] = gpu if key not in gpus else gpus[key].updated_by(gpu)
        owners.append(positions.setdefault(key, len(positions)))
        rows.append(gpu.latest)
    if len(gpus) > MAX_GPUS_PER_BODY:
        raise TooLarge(f"readings names more than {MAX_GPUS_PER_BODY:,} GPUs on one node.")
    columns: dict[str, list[Any]] = {name: [row.get(name) for row in rows] for name in ("time", *GPU_FIELDS)}
    columns["step"] = [round(time * 1000) for time in columns["time"]]
    frames = build_frames(
        columns,
        lambda name, i: f"readings[{i}].{name}",
        np.arange(len(rows)),
        GPU_ATTEMPT,
        np.array(owners),
        now,
    )
    return GpuReport(optional(given, "node", check_text) or "", list(gpus.values()), frames, len(readings))


def _sighting(reading: Any, where: str, now: float) -> GpuSighting:
    given = check_object(where, reading, _READING_FIELDS)
    if "time" in given and given["time"] is None:
        raise Invalid(
            f"{where}.time is part of a reading's identity: give it, or leave it out to use the server's."
        )
    latest = {"time": parse_time(f"{where}.time", given.get("time", now))}
    for name in GPU_FIELDS:
        if (value := given.get(name)) is not None:
            number = parse_number(f"{where}.{name}", value)
            if not math.isfinite(number):
                raise Invalid(f"{where}.{name} must be finite, or null when unknown; got {shown(value)}.")
            latest[name] = check_integer(f"{where}.{name}", number) if name in _WHOLE_FIELDS else number
    return GpuSighting(
        index=check_rank(f"{where}.index", given.get("index")),
        uuid=optional(given, "uuid", check_text, f"{where}."),
        name=optional(given, "name", check_text, f"{where}."),
        rank=optional(given, "rank", check_rank, f"{where}."),
        latest=latest,
    )
