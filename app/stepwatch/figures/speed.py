"""How fast the run goes, and where the time of a step goes."""

import numpy as np

from stepwatch.analytics import TrainingPerformanceAnalytics, throughput_curve
from stepwatch.analytics.timeline import values_at
from stepwatch.figures import marks
from stepwatch.figures.canvas import Chart, chart, colour, line, seconds_unit, y_axis
from stepwatch.figures.curves import coverage, off_scale
from stepwatch.figures.scale import fitted_range, smoothed
from stepwatch.figures.viewport import Frame

PHASES = {
    "data_time": ("Data", "green"),
    "forward_time": ("Forward", "sky"),
    "backward_time": ("Backward", "blue"),
    "gradient_sync_time": ("Sync", "orange"),
    "update_time": ("Update", "pink"),
    "wait_time": ("Other waits", "gold"),
}
MAXIMA = {"declared": "Declared peak", "flops": "Hardware peak", "best_observed": "Best sustained"}
NO_THROUGHPUT = "Log samples or tokens with each step, or set plan.batch_size. It takes two steps."
NO_PHASES = "Call stepwatch.watch(model, optimizer), or log step_time and its parts, such as forward_time."
NOT_SPLIT = "stepwatch.watch(model, optimizer) splits this into phases"
_MOST_POINTS = 300


def throughput(frame: Frame, performance: TrainingPerformanceAnalytics) -> Chart:
    rates = throughput_curve(frame.reader, min(frame.viewport.points, _MOST_POINTS), *frame.steps)
    tokens, samples = (np.array(rate, float) for rate in (rates.tokens_per_second, rates.samples_per_second))
    by_tokens = bool(np.isfinite(tokens).any())
    y, unit = (tokens, "Tokens") if by_tokens else (samples, "Samples")
    if not np.isfinite(y).any() and frame.zoom is None:
        return Chart(note=NO_THROUGHPUT)
    x = frame.at(rates.step, np.array(rates.time, float))
    weight = frame.viewport.smoothing
    data = [line(x, y, f"{unit}/s", colour("green", 45 if weight else None), 1 if weight else 1.6)]
    if weight:
        data.append(line(x, smoothed(y, weight), "Smoothed", colour("green")))
    ends = fitted_range(y, y, False, frame.viewport.outliers) or (0, 1)
    top, now = ends[1], performance.tokens_per_second if by_tokens else performance.cluster_throughput
    if now and performance.throughput_efficiency and performance.efficiency_basis and len(x):
        maximum = now / performance.throughput_efficiency  # In the unit that is drawn.
        limit = line(x, np.full(len(x), maximum), MAXIMA[performance.efficiency_basis], colour("muted"))
        data.append(limit | {"mode": "lines", "line": {"color": colour("muted"), "width": 1, "dash": "dash"}})
        top = max(top, 1.08 * maximum)
    return chart(
        frame.axis,
        frame.range,
        data + off_scale(x, y, y, (0, top)),
        y_axis(top) | {"range": [0, top]},
        f"{unit} a second" + ", scaled up from some ranks" * performance.throughput_extrapolated,
        yaxis2=marks.MARK_AXIS,
        shapes=marks.restart_shapes(frame),
        showlegend=True,
    )


def phases(frame: Frame) -> Chart:
    """Each phase's mean over ranks, stacked up to the step time."""
    names = [name for name in ("step_time", *PHASES) if name in frame.facts.metrics]
    if not names:
        return Chart(note=NO_PHASES)
    most = min(frame.viewport.points, _MOST_POINTS)
    read = {name: frame.read(name, most, frame.viewport.rank) for name in names}
    rows = read[names[0]]
    parts = {}
    for name in filter(read.__contains__, PHASES):
        own = read[name]
        logged = (values_at(own, rows.first_step, own.first_step.astype(float)) <= rows.last_step) & (
            rows.first_step <= own.last_step.max(initial=-1)
        )
        parts[PHASES[name]] = np.where(logged, np.nan_to_num(values_at(own, rows.first_step)).clip(0), 0)
    total = sum(parts.values(), np.zeros(len(rows)))
    if "step_time" in read:
        rest = np.nan_to_num(rows.mean - total).clip(0)
        if not parts or (rest > 0.01 * total).any():
            parts["Other" if parts else "Step time", "grey"], total = rest, total + rest
    x, top = (
        frame.at_middles(rows),
        (fitted_range(total * 0, total, False, frame.viewport.outliers) or (0, 1))[1],
    )
    factor, suffix = seconds_unit(top)
    whole = names == ["step_time"]
    stroke, opacity = (1.6, 14) if whole else (0.5, 75)
    data = [
        line(
            x, seconds * factor, words, colour(hue), stroke, stackgroup="step", fillcolor=colour(hue, opacity)
        )
        for (words, hue), seconds in parts.items()
    ]
    return chart(
        frame.axis,
        frame.range,
        data + off_scale(x, total, total, (0, top), timing=True),
        y_axis(top * factor, suffix) | {"range": [0, top * factor], "hoverformat": ",.4~r"},
        NOT_SPLIT if whole and len(rows) else coverage(rows),
        yaxis2=marks.MARK_AXIS,
        shapes=marks.restart_shapes(frame),
        showlegend=True,
    )
