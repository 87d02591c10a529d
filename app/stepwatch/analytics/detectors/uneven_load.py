"""Every step waits for a slow rank, but it is a different one each time, so no host is to blame."""

import numpy as np

from stepwatch.analytics.findings import Finding, finding
from stepwatch.analytics.phase_episodes import GROWTH_NOTICED, GROWTH_WARNED, MOST_EPISODES, best_sustained
from stepwatch.analytics.stats import (
    correlation,
    mean,
    quantile,
    row_maxima,
    row_means,
    row_medians,
    row_minima,
    spread,
)
from stepwatch.analytics.units import percent
from stepwatch.analytics.view import RunView
from stepwatch.analytics.work_history import (
    SHORTEST_EPISODE,
    Episode,
    Sample,
    sample,
    seconds_lost,
    steadied,
    work_history,
)
from stepwatch.data.table import Floats

# The slowest of many ranks is always somewhat late, so the bar is higher than for a straggler,
# unless the run has shown that it can do better or the cause is plainly the data.
NOTICED_SLOWDOWN = 1.08
WARNED_SLOWDOWN = 1.25
WARNED_SLOWDOWN_BY_DATA = 1.08
LENGTH_CORRELATION = (
    0.85  # Of forward with backward time, or of tokens with work: the mark of uneven lengths.
)
LENGTH_SPREAD = 0.035  # Lengths move every rank's work by at least this share; noise moves a few ranks'.
LARGEST_RANK_SHARE = 0.7  # Of the delay; beyond it, one rank is to blame.


def detect(view: RunView) -> list[Finding]:
    history = work_history(view)
    if len(history.ranks) < 2 or not len(history):
        return []
    # If even the rank that waits least waits longer than the exchange takes, the late one keeps changing.
    roving = row_minima(history.matrix(lambda each: each.wait))
    roving -= history.extreme(lambda each: each.least_wait, np.fmin)
    usual = best_sustained(roving)
    grown = history.episodes(steadied((roving - usual) / history.step_time) >= 1.5 * GROWTH_NOTICED)
    outright = history.episodes(steadied(roving / history.step_time) >= GROWTH_NOTICED)
    grown.sort(key=lambda episode: (not episode.active, -history.logged[episode.columns].sum()))
    tried = (_try(view, each, history.over(each, roving) - usual) for each in grown[:MOST_EPISODES])
    found = [each for each in tried if each]
    for episode in outright[::-1][:2]:
        covered = any(
            (each.first_step or 0) <= episode.last_step and episode.first_step <= (each.last_step or 0)
            for each in found
            if each.severity != "info" and each.active >= episode.active
        )
        if not covered and (result := _try(view, episode, None)):
            found = [each for each in found if each.severity != "info"] + [result]
    return found


def _try(view: RunView, episode: Episode, growth: float | None) -> Finding | None:
    steps = sample(view, episode.first_step, episode.last_step)
    if len(steps) < SHORTEST_EPISODE or len(steps.grid.ranks) < 2:
        return None
    # Less what each rank usually takes, which is the business of the straggler and stage findings.
    usual = row_medians(steps.work.T)
    changing = steps.work - usual
    changing -= row_means(changing)[:, None]
    balanced = row_maxima(usual + (steps.work - usual - changing))
    lost = np.maximum(row_maxima(steps.work) - balanced, 0)
    lost = np.minimum(lost, quantile(lost, 0.95))  # A blip or two is not a pattern.
    slowest = np.argmax(np.nan_to_num(steps.work, nan=-1), axis=1)
    if (
        not lost.sum() > 0
        or np.bincount(slowest, np.nan_to_num(lost)).max() > LARGEST_RANK_SHARE * lost.sum()
    ):
        return None
    if growth is not None:
        lost *= min(growth / mean(lost), 1)
    slowdown = steps.slowdown(lost)
    if not (NOTICED_SLOWDOWN if growth is None else 1 + 1.5 * GROWTH_NOTICED) <= slowdown < np.inf:
        return None
    link = _length_correlation(view, steps, changing)
    by_data = link >= LENGTH_CORRELATION and spread(changing[-32:].ravel()) >= LENGTH_SPREAD * mean(usual)
    bar = 1 + GROWTH_WARNED if growth is not None else WARNED_SLOWDOWN_BY_DATA if by_data else WARNED_SLOWDOWN
    span = episode.first_step, episode.last_step
    return finding(
        view,
        "uneven_load",
        "warning" if slowdown >= bar else "info",
        span,
        active=episode.active,
        summary=f"{'Uneven batches' if by_data else 'Ranks taking turns to be late'} "
        f"{'slow' if episode.active else 'slowed'} the average step by {percent(slowdown - 1)}; no host is to blame.",
        evidence={
            "cause": "sequence_lengths" if by_data else None,
            "correlation": link,
            "ranks_that_were_slowest": len(np.unique(slowest)),
            "steps_examined": len(steps),
        },
        advice="Sequence lengths differ between ranks. Pack or bucket sequences so that each rank gets equal work."
        if by_data
        else "Look for Python garbage collection (run gc.collect on the same step on every rank), "
        "uneven batches, or loaders that stall now and then.",
        slowdown=slowdown,
        seconds=seconds_lost(view, *span, slowdown),
    )


def _length_correlation(view: RunView, steps: Sample, changing: Floats) -> float:
    def varying(metric: str) -> Floats:
        values = steps.of(metric)[-64:]
        values = values - row_means(values.T)
        return (values - row_means(values)[:, None]).ravel()

    links = [np.nan]
    if view.has("forward_time") and view.has("backward_time"):
        links.append(correlation(varying("forward_time"), varying("backward_time")))
    if view.has("tokens"):
        links.append(correlation(varying("tokens"), changing[-64:].ravel()))
    return float(np.fmax.reduce(links))
