"""The loss is NaN or infinite. Other metrics may be: mixed precision makes infinite gradient norms."""

import numpy as np

from stepwatch.analytics.findings import Finding, finding, named, nodes_of
from stepwatch.analytics.loss_curve import loss_history, loss_ranks
from stepwatch.analytics.stats import stretches
from stepwatch.analytics.view import RunView
from stepwatch.data.buckets import Buckets

CLEAN_STEPS = 50  # An episode is over after this many logged steps with a finite loss.
MOST_FINDINGS = 10


def detect(view: RunView) -> list[Finding]:
    rows = loss_history(view)
    episodes = stretches(rows.finite < rows.count, bridge=CLEAN_STEPS - 1)
    # The first is kept, since later ones often follow from it.
    kept = episodes[:1] + episodes[1:][1 - MOST_FINDINGS :]
    return [_describe(view, rows[start:stop], int(rows.steps[stop:].sum())) for start, stop in kept]


def _describe(view: RunView, rows: Buckets, clean_since: int) -> Finding:
    first = int(rows.first_non_finite[0])
    last = int(rows.last_step[-1] if rows.finite[-1] == 0 or not clean_since else rows.first_non_finite[-1])
    points = view.points(view.facts.loss_metric or "", first, first)
    if (counted := loss_ranks(view)) is not None:
        points = points[np.isin(points.rank, counted)]
    broken = points[~np.isfinite(points.value)]
    # On every rank at once, it came through the weights and no rank stands out.
    ranks = broken.rank.tolist() if len(broken) < len(points) or view.workers == 1 else []
    attempt = view.attempt_of(first)
    word = "NaN" if np.isnan(broken.value).any() else "infinite"
    where = (
        f", first on r{named(ranks, nodes_of(view, ranks, attempt))[1:]}"
        if ranks and view.workers > 1
        else ""
    )
    return finding(
        view,
        "non_finite",
        "warning" if clean_since else "critical",
        (first, last),
        active=clean_since < CLEAN_STEPS,
        ranks=ranks,
        attempt=attempt,
        summary=f"The loss became {word} at step {first:,}{where}"
        + (", and is finite again." if clean_since else "."),
        evidence={"values": int((rows.count - rows.finite).sum()), "recovered": clean_since > 0},
        advice="Look at that batch for empty or corrupt samples, and at fp16 overflow."
        if clean_since
        else f"Restart from a checkpoint before step {first:,}. Check that step's batch, lower the learning "
        "rate, clip gradients, or use bf16 in place of fp16.",
        seconds=None if clean_since else np.subtract(rows.last_time[-1], view.time_of(first) or np.nan),
    )
