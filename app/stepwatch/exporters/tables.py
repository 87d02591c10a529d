"""CSV, JSON Lines and Parquet: one row for each value, GPU readings included."""

import csv
import io
from collections.abc import Generator, Iterator
from typing import Any

import msgspec
import numpy as np

from stepwatch.contract.metrics import GPU_FIELDS
from stepwatch.data.points import Points, spelled
from stepwatch.data.table import group_ends, group_starts
from stepwatch.store import RunView

COLUMNS = ("metric", "attempt", "rank", "step", "time", "value", "superseded", "node", "gpu")
GPU_PREFIX = "gpu/"
DAMAGED_PREFIX = "stepwatch/damaged/"

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")

Block = dict[str, Any]  # A list for each column, but for `value`, which is an array.


def write_csv(view: RunView) -> Generator[bytes, None, None]:
    yield (",".join(COLUMNS) + "\r\n").encode()
    for block in _blocks(view):
        for column in ("metric", "node"):
            inert = {text: _inert(text) for text in set(block[column])}
            block[column] = map(inert.get, block[column])
        text = io.StringIO()
        csv.writer(text).writerows(_rows(block))
        yield text.getvalue().encode()


def write_json_lines(view: RunView) -> Generator[bytes, None, None]:
    encoder = msgspec.json.Encoder()
    for block in _blocks(view):
        yield encoder.encode_lines(dict(zip(COLUMNS, row, strict=True)) for row in _rows(block))


def write_parquet(view: RunView) -> Generator[bytes, None, None]:
    import pyarrow as pa  # It takes tens of megabytes, so only a server that needs it loads it.
    import pyarrow.parquet as pq

    text, whole, real = pa.string(), pa.int64(), pa.float64()
    kinds = text, whole, whole, whole, real, real, pa.bool_(), text, whole
    schema, sink = pa.schema(zip(COLUMNS, kinds, strict=True)), _Sink()
    with pq.ParquetWriter(sink, schema, compression="zstd") as writer:
        for block in _blocks(view):
            writer.write_table(pa.table(block, schema))
            yield sink.taken()
    yield sink.taken()


class _Sink(io.RawIOBase):
    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, piece: Any) -> int:
        self._pieces.append(bytes(piece))
        return len(self._pieces[-1])

    def taken(self) -> bytes:
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)


def _inert(text: str | None) -> str | None:
    """So that a spreadsheet shows the text, and does not run it as a formula."""
    return (
        f"'{text}" if text and (text.startswith(_FORMULA_STARTS) or text.lstrip().startswith("=")) else text
    )


def _rows(block: Block) -> Iterator[tuple[Any, ...]]:
    return zip(*(spelled(block[name]) if name == "value" else block[name] for name in COLUMNS), strict=True)


def _block(metric: str, rows: Points, **columns: list[Any]) -> Block:
    times = np.where(np.isnan(rows.time), np.array(None), rows.time).tolist()
    given = {"metric": [metric] * len(rows), "time": times, "value": rows.value, **columns}
    return {name: given.get(name, [None] * len(rows)) for name in COLUMNS}


def _blocks(view: RunView) -> Iterator[Block]:
    nodes = {(rank.attempt, rank.rank): rank.node for rank in view.ranks()}
    for metric in sorted(view.metrics):
        for rows in view.everything.chunks(metric):
            attempt, rank = rows.attempt.tolist(), rows.rank.tolist()
            node = list(map(nodes.get, zip(attempt, rank, strict=True)))
            place = {"attempt": attempt, "rank": rank, "step": rows.step.tolist(), "node": node}
            yield _block(metric, rows, **place, superseded=_superseded(rows, view.visible_until))
    by_slot = {gpu.slot: gpu for gpu in view.gpus()}
    for field in GPU_FIELDS:
        for rows in view.gpu_readings.chunks(field):
            gpus = [by_slot[slot] for slot in rows.rank.tolist()]
            place = {
                "rank": [g.rank for g in gpus],
                "node": [g.node for g in gpus],
                "gpu": [g.index for g in gpus],
            }
            yield _block(GPU_PREFIX + field, rows, **place, superseded=[False] * len(rows))
    for damage in view.damage:
        row = {
            "metric": [DAMAGED_PREFIX + (damage.metric or "")],
            "attempt": [damage.attempt],
            "step": [damage.first_step],
        }
        yield {name: [None] for name in COLUMNS} | row | {"value": np.array([np.nan])}


def _superseded(rows: Points, visible_until: dict[int, int]) -> list[bool]:
    attempts, last_steps = np.array(sorted(visible_until.items())).T
    visible = np.flatnonzero(rows.step <= last_steps[np.searchsorted(attempts, rows.attempt)])
    newest = group_ends(group_starts(rows.step[visible], rows.rank[visible]), len(visible)) - 1
    superseded = np.ones(len(rows), bool)
    superseded[visible[newest]] = False
    return superseded.tolist()
