"""Where the wall time went, and what it cost."""

import numpy as np

from stepwatch.analytics.efficiency import devices
from stepwatch.analytics.gpu_readings import energy_kwh, mean_reading
from stepwatch.analytics.pauses import time_split
from stepwatch.analytics.progress import eta
from stepwatch.analytics.results import Cost, Goodput, GoodputSeconds
from stepwatch.analytics.stats import durations, figure, median, product, ratio
from stepwatch.analytics.timeline import timeline, values_at
from stepwatch.analytics.view import RunView, shared
from stepwatch.data.run import Attempt

SHORTEST_PAUSE_STEPS = 3  # With no step_time to tell them apart, a briefer stray delay is a slow step.


def _paused_seconds(view: RunView) -> float:
    split = time_split(view)
    line, scheduled = split.line, float(split.scheduled.sum())
    reported = durations(values_at(view.history("step_time"), line.stop)) * line.steps
    if view.clock_metric == "step_time" and view.spacing == 1:
        return max(float(np.nansum(line.seconds - reported)), scheduled)
    stray = np.fmin(split.stray, np.maximum(line.seconds - reported, 0))
    return scheduled + float(stray[stray > SHORTEST_PAUSE_STEPS * split.steady / line.steps].sum())


def _lost_work(view: RunView, attempt: Attempt, cut: int) -> tuple[int, float]:
    """The steps of an attempt from `cut` on, which a later one did again, and their seconds."""
    first = attempt.first_step if attempt.resume_step is None else attempt.resume_step
    if first is None or attempt.last_step is None or attempt.last_step < cut:
        return 0, 0.0
    if attempt.resume_step is None and attempt is not view.attempts[0]:
        return 0, 0.0  # It never trained.
    kept = view.clock[view.clock.attempt == attempt.attempt]
    began = figure(kept.last_time[-1]) if len(kept) else attempt.first_time
    seconds = 0.0 if began is None or attempt.last_time is None else max(attempt.last_time - began, 0)
    return attempt.last_step - max(cut, first) + 1, seconds


def _idle_seconds(view: RunView) -> float:
    """How long a run that hangs, or hung before it went silent, has held its devices without a step."""
    facts = view.facts
    if view.status not in ("stalled", "lost") or facts.step_seen is None:
        return 0.0
    return max((facts.now if view.status == "stalled" else facts.last_seen or 0) - facts.step_seen, 0)


@shared
def _accounts(view: RunView) -> tuple[Goodput, dict[int, float]]:
    """Goodput, and the seconds for which each attempt held its devices."""
    line = timeline(view)
    pace = figure(median(line.seconds / line.steps)) or 0.0
    held: dict[int, float] = {}
    redone_steps, kept, redone, downtime = 0, 0.0, 0.0, 0.0
    cut: int | None = None
    next_start: float | None = None
    for attempt in reversed(view.attempts):
        steps, lost = (0, 0.0) if cut is None else _lost_work(view, attempt, cut)
        own = float(line.seconds[line.attempt == attempt.attempt].sum())
        rows = view.clock[view.clock.attempt == attempt.attempt]
        began = figure(rows.first_time[0]) if len(rows) else attempt.first_time
        if began is not None and (len(rows) or steps):
            if next_start is not None:
                # A step's time marks its end, so the next attempt's first step came out of the gap.
                gap = max(next_start - (began + own + lost), 0)
                kept, downtime = kept + min(pace, gap), downtime + gap - min(pace, gap)
            next_start = began
        held[attempt.attempt] = own + lost
        redone_steps, kept, redone = redone_steps + steps, kept + own, redone + lost
        if attempt.resume_step is not None:
            cut = attempt.resume_step if cut is None else min(cut, attempt.resume_step)
    idle = _idle_seconds(view)
    held[view.attempt] = held.get(view.attempt, 0) + idle
    paused = min(_paused_seconds(view), kept)
    seconds = GoodputSeconds(kept - paused, redone, downtime + idle, paused)
    share = ratio(seconds.productive, kept + redone + seconds.downtime) if kept + redone > 0 else None
    return Goodput(
        share, max(len(view.attempts) - 1, 0), redone_steps, None if share is None else seconds
    ), held


def goodput(view: RunView) -> Goodput:
    return _accounts(view)[0]


def cost(view: RunView) -> Cost:
    section, held = _accounts(view)

    def size(attempt: int) -> float:
        ranks = len(view.ranks_by_attempt.get(attempt, ()))
        resized = attempt != view.attempt and ranks > 1 and ranks != len(view.ranks)
        return devices(view) * (ranks / view.workers if resized else 1)

    device_seconds = sum(seconds * size(attempt) for attempt, seconds in held.items())
    hours = None if section.seconds is None else figure(device_seconds / 3600)
    hours_left = ratio(eta(view).seconds, 3600)
    left = product(hours_left, devices(view))
    energy = energy_kwh(view)
    kilowatts = ratio(product(mean_reading(view, "power_w"), len(view.gpus)), 1000)
    if kilowatts is None:
        kilowatts = ratio(energy, sum(held.values()) / 3600)
    price = view.plan.cost_per_hour
    return Cost(
        hours, product(hours, price), product(left, price), energy, left, product(kilowatts, hours_left)
    )
