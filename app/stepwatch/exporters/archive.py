"""The archive: everything that a run was sent. The same data gives the same bytes, however it is stored."""

import zlib
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from stepwatch.contract.exports import ARCHIVE_RECORD, ARCHIVE_VERSION
from stepwatch.contract.metrics import GPU_FIELDS, HOST_READINGS
from stepwatch.data.points import Points, spelled
from stepwatch.data.run import Attempt, Rank
from stepwatch.store import RunView

ROWS_PER_RECORD = 20_000

Record = dict[str, Any]


def write_archive(view: RunView) -> Generator[bytes, None, None]:
    gzip = zlib.compressobj(3, wbits=zlib.MAX_WBITS + 16)
    count = 0
    for record in _records(view):
        count += 1
        if piece := gzip.compress(msgspec.json.encode(record) + b"\n"):
            yield piece
    yield gzip.compress(
        msgspec.json.encode({"record": "end", "records": count, "damaged": view.damage}) + b"\n"
    )
    yield gzip.flush()


def _records(view: RunView) -> Iterator[Record]:
    yield {"record": ARCHIVE_RECORD, "version": ARCHIVE_VERSION, "run": view.id, "settings": view.settings}
    for attempt in view.attempts:
        columns = view.of_attempt(attempt.attempt)
        for metric in sorted(view.metrics):
            for rows in _even_parts(columns.chunks(metric)):
                heading = {"record": "values", "attempt": attempt.attempt, "metric": metric}
                yield heading | {
                    "step": rows.step.tolist(),
                    "rank": rows.rank.tolist(),
                    **_timed_values(rows),
                }
        yield _attempt(attempt, [rank for rank in view.ranks() if rank.attempt == attempt.attempt])
    yield from _gpus(view)
    for event in (*view.events(), *view.events(HOST_READINGS)):
        yield {"record": "event", **vars(event)}


def _timed_values(rows: Points) -> Record:
    return {"time": rows.time.tolist(), "value": spelled(rows.value)}


def _said(status: str | None) -> str | None:
    """`imported` only says that nobody did, and an import says it again of a run that has not ended."""
    return None if status == "imported" else status


def _attempt(attempt: Attempt, ranks: list[Rank]) -> Record:
    end = {
        "status": attempt.status,
        "time": attempt.ended_at,
        "rank": attempt.failed_rank,
        "error": attempt.error,
    }
    fields = ("rank", "node", "stage", "heartbeat_step", "phase", "phase_age")
    return {
        "record": "attempt",
        "attempt": attempt.attempt,
        "ranks": [
            {name: getattr(rank, name) for name in fields} | {"status": _said(rank.status)} for rank in ranks
        ],
        "end": end if _said(attempt.status) else None,
    }


def _gpus(view: RunView) -> Iterator[Record]:
    gpus = sorted(view.gpus(), key=lambda gpu: (gpu.node, gpu.index, gpu.uuid or ""))
    for gpu in gpus:
        labels = {name: getattr(gpu, name) for name in ("node", "index", "uuid", "name", "rank")}
        yield {"record": "gpu", **labels, "latest": dict(sorted(gpu.latest.items()))}
    position_of_slot = np.argsort([gpu.slot for gpu in gpus])
    for field in GPU_FIELDS:
        chunks = view.gpu_readings.chunks(field)
        for rows in _even_parts(
            replace(rows, rank=position_of_slot[rows.rank]).last_wins() for rows in chunks
        ):
            yield {"record": "gpu_values", "field": field, "gpu": rows.rank.tolist(), **_timed_values(rows)}


def _even_parts(chunks: Iterable[Points]) -> Iterator[Points]:
    rest = Points.empty()
    for chunk in chunks:
        rest = Points.concat([rest, chunk])
        while len(rest) >= ROWS_PER_RECORD:
            yield rest[:ROWS_PER_RECORD]
            rest = rest[ROWS_PER_RECORD:]
    if len(rest):
        yield rest
