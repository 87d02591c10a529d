"""Metrics batches and heartbeats."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stepwatch.contract import limits
from stepwatch.contract.errors import Invalid, TooLarge
from stepwatch.contract.limits import check_integer, check_text, shown
from stepwatch.contract.scalars import parse_number
from stepwatch.data.table import Ints
from stepwatch.data.writes import Frame, Report, value_count
from stepwatch.intake.body import check_list, check_object, optional
from stepwatch.intake.columns import plain_matrix, step_column, time_column, value_column

MAX_BATCHES = 20_000
MAX_LAYOUTS = 100_000  # Different sets of metrics in one body; each costs a few arrays.

_BATCH_FIELDS = (
    "steps",
    "columns",
    "rank",
    "node",
    "attempt",
    "stage",
    "heartbeat_step",
    "phase",
    "phase_age",
)
_HEARTBEAT_FIELDS = ("rank", "node", "attempt", "step", "phase", "phase_age")

_check_name = functools.lru_cache(4096)(limits.check_metric_name)


def check_rank(field: str, value: Any) -> int:
    return check_integer(field, value, 0, limits.MAX_RANK)


def parse_metrics(body: Any, now: float) -> list[Report]:
    batches = body if isinstance(body, list) else [body]
    if len(batches) > MAX_BATCHES:
        raise TooLarge(f"The body holds more than {MAX_BATCHES:,} batches. Send it in parts.")
    reports = []
    values = layouts = 0
    for position, batch in enumerate(batches):
        report = _parse_batch(batch, f"[{position}]." if batches is body else "", now)
        values, layouts = values + value_count([report]), layouts + len(report.frames)
        if values > limits.MAX_BATCH_VALUES:
            raise TooLarge(f"The body holds more than {limits.MAX_BATCH_VALUES:,} values. Send it in parts.")
        _check_layouts(layouts)
        reports.append(report)
    return reports


def parse_heartbeat(body: Any) -> Report:
    given = check_object("A heartbeat", body, _HEARTBEAT_FIELDS)
    return _report(given, "", optional(given, "attempt", check_integer), "step", ())


def _parse_batch(batch: Any, where: str, now: float) -> Report:
    given = check_object(where.rstrip(".") or "A batch", batch, _BATCH_FIELDS)
    if (given.get("steps") is None) == (given.get("columns") is None):
        raise Invalid(f"A batch needs {where}steps or {where}columns, and not both.")
    attempt = optional(given, "attempt", check_integer, where) or 0
    rank = optional(given, "rank", check_rank, where) or 0
    if given.get("steps") is not None:
        frames = _frames_from_rows(given["steps"], f"{where}steps", attempt, rank, now)
    else:
        frames = _frames_from_columns(given["columns"], f"{where}columns", attempt, rank, now)
    return _report(given, where, attempt, "heartbeat_step", frames)


def _report(
    given: dict[str, Any], where: str, attempt: int | None, step_field: str, frames: Sequence[Frame]
) -> Report:
    return Report(
        rank=optional(given, "rank", check_rank, where) or 0,
        attempt=attempt,
        node=optional(given, "node", check_text, where),
        stage=optional(given, "stage", check_rank, where),
        frames=frames,
        heartbeat_step=optional(given, step_field, check_integer, where),
        phase=optional(given, "phase", check_text, where),
        phase_age=optional(given, "phase_age", _check_age, where),
    )


def _check_age(field: str, value: Any) -> float:
    seconds = parse_number(field, value)
    if not 0 <= seconds < math.inf:
        raise Invalid(f"{field} must be a number of seconds, 0 or above; got {shown(value)}.")
    return seconds


def _check_layouts(count: int) -> None:
    if count > MAX_LAYOUTS:
        raise TooLarge(
            f"The body holds more than {MAX_LAYOUTS:,} different sets of metrics. Send it in parts."
        )


def _frames_from_rows(rows: Any, where: str, attempt: int, rank: int, now: float) -> list[Frame]:
    positions_by_keys: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for position, row in enumerate(check_list(where, rows)):
        if type(row) is not dict:
            check_object(f"{where}[{position}]", row)
        positions_by_keys[tuple(row)].append(position)
    _check_layouts(len(positions_by_keys))
    frames = []
    for keys, positions in positions_by_keys.items():
        if "step" not in keys:
            raise Invalid(f"{where}[{positions[0]}].step is missing.")
        columns = dict(zip(keys, zip(*(rows[i].values() for i in positions), strict=True), strict=True))

        def field(name: str, i: int, positions: list[int] = positions) -> str:
            return f"{where}[{positions[i]}].{name}"

        frames += build_frames(columns, field, np.array(positions), attempt, rank, now)
    return frames


def _frames_from_columns(columns: Any, where: str, attempt: int, rank: int, now: float) -> list[Frame]:
    if "step" not in check_object(where, columns):
        raise Invalid(f"{where}.step is missing.")
    length = len(check_list(f"{where}.step", columns["step"]))
    for name, column in columns.items():
        if type(column) is not list or len(column) != length:
            check_list(f"{where}.{_check_name(name)}", column)
            raise Invalid(f"{where}.{name} has {len(column)} entries, but {where}.step has {length}.")
    return build_frames(
        columns, lambda name, i: f"{where}.{name}[{i}]", np.arange(length), attempt, rank, now
    )


def build_frames(
    columns: Mapping[str, Sequence[Any]],
    field: Callable[[str, int], str],
    order: Ints,
    attempt: int,
    rank: int | Ints,
    now: float,
) -> list[Frame]:
    """One frame for each set of metrics that have their nulls in the same rows."""
    if len(columns) > limits.MAX_METRICS_PER_RUN + 2:
        raise TooLarge(f"A run holds at most {limits.MAX_METRICS_PER_RUN:,} metric names.")
    step = step_column(columns["step"], functools.partial(field, "step"))
    if "time" in columns:
        time = time_column(columns["time"], functools.partial(field, "time"))
    else:
        time = np.full(len(step), round(now * 1000) / 1000)
    ranks = np.full(len(step), rank)
    given = {_check_name(name): column for name, column in columns.items() if name not in ("step", "time")}
    if (values := plain_matrix(given.values(), len(step))) is not None:
        return [Frame(attempt, tuple(given), step, time, ranks, order, values)]
    groups: dict[bytes | None, dict[str, Any]] = defaultdict(dict)
    for name, column in given.items():
        numbers, present = value_column(column, functools.partial(field, name))
        if len(numbers):
            groups[None if present is None else present.tobytes()][name] = numbers
    frames = []
    for mask, metrics in groups.items():
        rows = slice(None) if mask is None else np.frombuffer(mask, np.bool_)
        values = np.array(list(metrics.values()))
        frames.append(
            Frame(attempt, tuple(metrics), step[rows], time[rows], ranks[rows], order[rows], values)
        )
    return frames
