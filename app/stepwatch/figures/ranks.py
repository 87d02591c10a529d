"""Each rank's work time against that of its peers."""

import numpy as np

from stepwatch.analytics import WorkTimeMap, work_time_map
from stepwatch.data.table import Floats
from stepwatch.figures import marks
from stepwatch.figures.canvas import Chart, Json, chart, colour, line, numbers, seconds_unit, y_axis
from stepwatch.figures.viewport import Frame

MOST_ROWS = 48  # Each stays several pixels high.
COLUMNS = 64  # The store keeps each rank's figures at this grain.
LEAST_TOP_PERCENT = 25  # Ordinary jitter stays pale.
NAMED_FROM_PERCENT = 10
MOST_NAMED = 3
_NOTHING = {"type": "scatter", "x": [], "y": []}
NO_WORK = "Log step_time and gradient_sync_time on every rank, or call stepwatch.watch(model, optimizer)."


def _read(frame: Frame) -> tuple[WorkTimeMap, Floats]:
    """The map, and for each cell the work of the usual rank of the same pipeline stage."""
    work = work_time_map(frame.reader, COLUMNS, *frame.steps)
    stage_of = {rank.rank: rank.stage for rank in frame.reader.ranks() if rank.stage is not None}
    stages = np.array([stage_of.get(rank, -1) for rank in work.ranks])
    if len(np.unique(stages)) == len(stages):
        stages[:] = -1  # With one rank to a stage, the other stages are the only peers.
    usual = np.empty_like(work.work_time)
    for stage in np.unique(stages):
        ordered = np.sort(work.work_time[stages == stage], axis=0)
        lower_middle = (np.isfinite(ordered).sum(axis=0) - 1).clip(0) // 2  # Of two ranks, the faster.
        usual[stages == stage] = np.take_along_axis(ordered, lower_middle[None], axis=0)
    return work, usual


def heat_map(frame: Frame) -> Chart:
    """With many ranks a row holds several and shows the slowest, so that one in a thousand stands out."""
    work, usual = _read(frame)
    starts = frame.at(work.step, np.array(work.time, float))
    if not (placed := np.isfinite(starts)).any():
        return Chart(note=NO_WORK) if frame.zoom is None else chart(frame.axis, frame.range, [_NOTHING], {})
    excess = (100 * (work.work_time / usual - 1))[:, placed]
    ranks, per_row = np.array(work.ranks), 1 << ((len(work.ranks) - 1) // MOST_ROWS).bit_length()
    padded = np.pad(
        np.where(np.isfinite(excess), excess, -np.inf), ((0, -len(ranks) % per_row), (0, 0)), "edge"
    )
    grouped = padded.reshape(-1, per_row, padded.shape[1])
    firsts = np.arange(0, len(ranks), per_row)
    z, slowest = grouped.max(axis=1), ranks[firsts[:, None] + grouped.argmax(axis=1)]
    lasts = ranks[np.minimum(firsts + per_row, len(ranks)) - 1]
    labels = [f"{a}" if a == b else f"{a}–{b}" for a, b in zip(ranks[firsts], lasts, strict=True)]
    lasting = np.sort(z.clip(0), axis=1)[:, -1 - z.shape[1] // 10]  # A blip does not set the scale.
    named = np.flatnonzero(lasting > max(NAMED_FROM_PERCENT, 2 * np.median(lasting)))
    ticks = list(range(0, len(labels), max(1, len(labels) // 8)))
    trace = {
        "type": "heatmap",
        "x": numbers(_edges(starts[placed])),
        "y": list(range(len(labels))),
        "z": numbers(np.round(z, 1)),
        "customdata": slowest.tolist(),
        "zmin": 0,
        "zmax": float(np.clip(lasting.max(), LEAST_TOP_PERCENT, 100)),
        "colorscale": [[at, colour(f"heat{n}")] for n, at in enumerate((0, 0.2, 0.6, 1))],
        "ygap": 1,
        "hoverongaps": False,
        "hovertemplate": "Rank %{customdata}: %{z:+.1f}% against the usual rank<extra></extra>",
        "colorbar": {"thickness": 8, "outlinewidth": 0, "tickprefix": "+", "ticksuffix": "%", "nticks": 5}
        | {"xpad": 0, "x": 1.008},
    }
    return chart(
        frame.axis,
        frame.range,
        [trace],
        {"autorange": "reversed", "tickvals": ticks, "ticktext": [labels[at] for at in ticks]}
        | {"showgrid": False, "ticks": "", "title": {"text": "Rank", "standoff": 8, "font": {"size": 11}}},
        f"Each row shows the slowest of {per_row} ranks" if per_row > 1 else "",
        hovermode="closest",
        shapes=marks.restart_shapes(frame),
        annotations=[
            _name_tag(int(row), int(np.bincount(slowest[row, z[row] >= lasting[row]]).argmax()))
            for row in named
            if len(named) <= MOST_NAMED and len(ticks) < len(ranks)
        ],
    )


def _name_tag(row: int, rank: int) -> Json:
    place = {"xref": "paper", "x": 0.005, "xanchor": "left", "y": row, "showarrow": False}
    return place | {"text": f"Rank {rank}", "bgcolor": colour("card", 90), "font": {"color": colour("text")}}


def _edges(starts: Floats) -> Floats:
    starts = np.fmax.accumulate(starts)
    width = float(np.median(np.diff(starts))) if len(starts) > 1 else 1
    return np.append(starts, starts[-1] + (width or 1))


def _stairs(starts: Floats, y: Floats, name: str, hue: str) -> Json:
    """Each value holds from its start to the next, so a slope would show a change before it happened."""
    if len(starts) < 2:
        return line(starts, y, name, colour(hue))
    trace = line(_edges(starts), np.append(y, y[-1]), name, colour(hue))
    return trace | {"mode": "lines", "line": trace["line"] | {"shape": "hv"}}


def one_rank(frame: Frame) -> Chart:
    work, usual = _read(frame)
    if frame.viewport.rank not in work.ranks:
        return Chart(note=NO_WORK) if frame.zoom is None else chart(frame.axis, frame.range, [_NOTHING], {})
    row, x = work.ranks.index(frame.viewport.rank), frame.at(work.step, np.array(work.time, float))
    largest = float(np.fmax.reduce(work.work_time[row], initial=0))
    factor, suffix = seconds_unit(largest)
    data = [
        _stairs(x, usual[row] * factor, "Usual rank", "grey"),
        _stairs(x, work.work_time[row] * factor, f"Rank {frame.viewport.rank}", "orange"),
    ]
    return chart(frame.axis, frame.range, data, y_axis(largest * factor, suffix) | {"rangemode": "tozero"})
