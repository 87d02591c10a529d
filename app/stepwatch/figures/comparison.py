"""Several runs on one chart, and what each took to reach a given loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stepwatch.analytics import throughput_curve
from stepwatch.contract.metrics import TIMING_METRICS
from stepwatch.data.buckets import Buckets
from stepwatch.data.run import RunReader
from stepwatch.data.table import Floats
from stepwatch.figures import curves, marks
from stepwatch.figures.canvas import FEW_POINTS, SERIES, Chart, Json, as_text, chart, colour, line
from stepwatch.figures.scale import fitted_range, smoothed
from stepwatch.figures.speed import NO_THROUGHPUT
from stepwatch.figures.viewport import Frame, Viewport, XAxis

MOST_RUNS = len(SERIES)
CHARTS = ("loss", "throughput", "metric")
STEADY_POINTS = 9  # One lucky batch does not count as reaching a loss.
_REACH_BUCKETS = 4096


@dataclass(frozen=True)
class Curve:
    """One run's part of an overlaid chart."""

    name: str
    hue: str
    x: Floats
    mean: Floats
    rows: Buckets | None
    marks: list[Json]
    ends: list[float] | None = None  # Of the run's own x axis.


def axis_for(durations: Sequence[float], viewport: Viewport) -> XAxis:
    return XAxis.of(viewport.axis, max(durations, default=0))


def curve_of(frame: Frame, chart_name: str, name: str, place: int, by_tokens: bool) -> Curve:
    with np.errstate(all="ignore"):
        if chart_name == "throughput":
            rates = throughput_curve(frame.reader, frame.viewport.points // 2 + 1, *frame.steps)
            y = np.array(rates.tokens_per_second if by_tokens else rates.samples_per_second, float)
            x = frame.at(rates.step, np.array(rates.time, float))
            return Curve(name, SERIES[place], x, y, None, [], frame.range)
        rows = frame.read((frame.facts.loss_metric if chart_name == "loss" else frame.viewport.metric) or "")
        faults = [
            trace | {"marker": trace["marker"] | {"color": colour(SERIES[place])}}
            for trace in marks.non_finite(frame, rows)
        ]
        return Curve(name, SERIES[place], frame.at_middles(rows), rows.mean, rows, faults, frame.range)


def overlay(chart_name: str, parts: Sequence[Curve], viewport: Viewport, axis: XAxis, note: str) -> Chart:
    drawn = [
        part for part in parts if np.isfinite(part.x).any() and (np.isfinite(part.mean).any() or part.marks)
    ]
    zoom = viewport.zoom
    if not drawn and zoom is None:
        return Chart(note=NO_THROUGHPUT if chart_name == "throughput" else "No run has values to show here.")
    log = viewport.log and not any((part.mean <= 0).any() for part in drawn)
    spans = [(part.mean,) * 2 if part.rows is None else (part.rows.min, part.rows.max) for part in drawn]
    data: list[Json] = []
    timing = chart_name == "metric" and viewport.metric in TIMING_METRICS
    with np.errstate(all="ignore"):
        fitted = [own for span in spans if (own := fitted_range(span[0], span[1], log, viewport.outliers))]
        ends = (min(low for low, _ in fitted), max(high for _, high in fitted)) if fitted else None
        if ends and chart_name == "throughput" and not log:
            ends = 0, ends[1]
        for part, span in zip(drawn, spans, strict=True):
            weight = viewport.smoothing if len(part.x) > FEW_POINTS else 0
            behind = [] if part.rows is None else curves.band(part.x, part.rows, part.hue, ends)
            if not behind and weight:
                behind = [line(part.x, part.mean, part.name, colour(part.hue, 25), 1)]
            edges = curves.off_scale(part.x, span[0], span[1], ends, timing)
            edges = [trace | {"marker": trace["marker"] | {"color": colour(part.hue)}} for trace in edges]
            quiet = {"showlegend": False, "legendgroup": part.hue}
            data += [trace | quiet | {"hoverinfo": "skip", "hovertemplate": None} for trace in behind]
            data += [trace | quiet for trace in edges + part.marks]
            main = line(part.x, smoothed(part.mean, weight, ends), part.name, colour(part.hue))
            data.append(main | {"legendgroup": part.hue, "name": as_text(part.name, 40)})
        data, y = curves.on_axis(data, ends, log, timing)
    notes = [note, curves.NOT_LOG if viewport.log and not log else ""]
    notes.append(f"Shows {len(drawn)} of {len(parts)} runs" if len(drawn) < len(parts) else "")
    return chart(
        axis,
        [zoom.low / axis.seconds, zoom.high / axis.seconds]
        if zoom and zoom.axis == axis.kind
        else _span(parts),
        data or [{"type": "scatter", "x": [], "y": []}],
        y,
        " · ".join(filter(None, notes)),
        yaxis2=marks.MARK_AXIS,
        showlegend=chart_name != "metric",
    )


def _span(parts: Sequence[Curve]) -> list[float] | None:
    """An x axis that holds every run, so that all the charts line up."""
    places = [x for part in parts for x in part.ends or part.x[np.isfinite(part.x)].tolist()]
    return [min(places), max(places)] if len(set(places)) > 1 else None


@dataclass(frozen=True)
class Descent:
    """A run's loss as the median of its newest few points, with what had been spent at each."""

    step: Floats
    loss: Floats
    seconds: Floats  # Within attempts, so a wait in the queue does not count.
    device_hours: Floats

    @classmethod
    def of(cls, reader: RunReader) -> "Descent":
        facts = reader.facts
        rows = reader.kept.buckets(facts.loss_metric or "", _REACH_BUCKETS)[0]
        rows = rows[np.isfinite(rows.mean)]
        loss = rows.mean
        if len(rows) > FEW_POINTS:
            padded = np.pad(loss, (STEADY_POINTS - 1, 0), "edge")
            loss = np.sort(np.lib.stride_tricks.sliding_window_view(padded, STEADY_POINTS))[
                :, STEADY_POINTS // 2
            ]
        seconds, device_seconds = rows.last_time * 0, rows.last_time * 0
        declared = facts.config.distributed.num_workers if facts.config.distributed else 1
        reporting = [rank.attempt for rank in reader.ranks()]
        for attempt in facts.attempts:
            if attempt.first_time is not None and attempt.last_time is not None:
                spent = np.clip(rows.last_time, attempt.first_time, attempt.last_time) - attempt.first_time
                ranks = reporting.count(attempt.attempt)
                resized = ranks > 1 and attempt is not facts.attempts[-1]
                seconds += spent
                device_seconds += spent * (ranks if resized else max(ranks, declared))
        devices_per_rank = facts.config.plan.devices_per_rank or 1
        return cls(rows.last_step.astype(float), loss, seconds, device_seconds * devices_per_rank / 3600)

    @property
    def best(self) -> float | None:
        return float(self.loss.min()) if len(self.loss) else None

    def reaching(self, target: float) -> tuple[int, float | None, float | None] | None:
        """The step, seconds and device-hours at which the loss first was at most `target`."""
        if not len(places := np.flatnonzero(self.loss <= target)):
            return None
        at = places[0]
        if not np.isfinite(self.seconds[at]):
            return int(self.step[at]), None, None
        return int(self.step[at]), float(self.seconds[at]), float(self.device_hours[at])
