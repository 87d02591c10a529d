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
NOTICED_SHARE = 0.07
WARNED_SLOWDOWN = 1.25
WARNED_SLOWDOWN_BY_DATA = 1.08
LENGTH_CORRELATION = (
    0.85  # Of forward with backward time, or of tokens with work: the mark of uneven lengths.
)
LENGTH_SPREAD = 0.035  # Lengths move every rank's work by at least this share; noise moves a few ranks'.
FEWEST_STEPS = 30
BLIPS = 5  # This many of the longest delays may be blips, and count as no longer than the next.
LARGEST_RANK_SHARE = 0.7  # Of the delay; beyond it, one rank is to blame.


def detect(view: RunView) -> list[Finding]:
    history = work_history(view)
    if len(history.ranks) < 2 or not len(history):
        return []
    # Waiting beyond what the exchange itself takes is waiting for another rank.
    waiting = row_means(history.matrix(lambda each: each.wait))
    waiting -= history.extreme(lambda each: each.least_wait, np.fmin)
    usual = best_sustained(waiting)
    grown = history.episodes(steadied((waiting - usual) / history.step_time) >= GROWTH_NOTICED)
    grown.sort(key=lambda episode: (not episode.active, -history.logged[episode.columns].sum()))
    found = [each for episode in grown[:MOST_EPISODES] if (each := _try(view, episode, usual))]
    for episode in history.episodes(steadied(waiting / history.step_time) >= NOTICED_SHARE)[::-1][:2]:
        inside = [each for each in found if episode.first_step <= (each.last_step or 0) <= episode.last_step]
        if (whole := _try(view, episode, None)) and all(_outweighs(whole, each) for each in inside):
            found = [each for each in found if each not in inside] + [whole]
    return found


def _outweighs(whole: Finding, growth: Finding) -> bool:
    """Whether what looked like growth is only a ripple on a load that was uneven all along."""
    ripple = (whole.cost.slowdown or 1) - 1 > 3 * ((growth.cost.slowdown or 1) - 1)
    return ripple or growth.severity == "info"


def _try(view: RunView, episode: Episode, before: float | None) -> Finding | None:
    """With `before`, the wait at the run's best, only the growth since then counts."""
    steps = sample(view, episode.first_step, episode.last_step)
    if len(steps) < FEWEST_STEPS or len(steps.grid.ranks) < 2:
        return None
    # Less what each rank usually takes, which is the business of the straggler and stage findings.
    usual = row_medians(steps.work.T)
    changing = steps.work - usual
    common = row_medians(changing)
    changing -= common[:, None]
    lost = np.maximum(row_maxima(steps.work) - row_maxima(usual) - common, 0)
    lost = np.minimum(lost, quantile(lost, min(0.97, 1 - BLIPS / len(steps))))
    slowest = np.argmax(np.nan_to_num(steps.work, nan=-1), axis=1)
    if (
        not lost.sum() > 0
        or np.bincount(slowest, np.nan_to_num(lost)).max() > LARGEST_RANK_SHARE * lost.sum()
    ):
        return None
    if before is not None:
        lost *= 1 - np.divide(before, mean(lost))
    slowdown = steps.slowdown(lost)
    if not (1 / (1 - NOTICED_SHARE) if before is None else 1 + GROWTH_NOTICED) <= slowdown < np.inf:
        return None
    link = _length_correlation(view, steps, changing)
    by_data = link >= LENGTH_CORRELATION and spread(changing[-32:].ravel()) >= LENGTH_SPREAD * mean(usual)
    bar = 1 + GROWTH_WARNED if before is not None else WARNED_SLOWDOWN_BY_DATA if by_data else WARNED_SLOWDOWN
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
