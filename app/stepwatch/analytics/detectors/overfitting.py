"""The validation loss rises while the training loss falls."""

import numpy as np

from stepwatch.analytics.findings import Finding, finding
from stepwatch.analytics.loss_curve import Scale, whole_curve
from stepwatch.analytics.stats import median, rolling_median, spread
from stepwatch.analytics.units import number
from stepwatch.analytics.view import RunView

FEWEST_EVALUATIONS = 3  # Since the best one.
NOTICED_RISE = 0.015
WARNED_RISE = 0.03
SIGMAS = 3


def detect(view: RunView) -> list[Finding]:
    if (name := view.validation_loss) is None:
        return []
    rows, level = view.overview(name)
    rows = rows.across_attempts(level)
    rows = rows[np.isfinite(rows.mean)]
    if len(rows) < FEWEST_EVALUATIONS + 2:
        return []
    heights = Scale.of(rows.mean).heights(rows.mean)
    reach = len(rows) // 20
    levels = rolling_median(heights, reach, reach)
    best, newest = int(np.argmin(levels)), max(FEWEST_EVALUATIONS, reach)
    rise = median(heights[-newest:]) - levels[best]
    noise = spread(np.diff(heights, 2)) / np.sqrt(6)
    # The lowest of many noisy values is low by luck, hence the extra sigma.
    if len(rows) - 1 - best < newest or rise < max(NOTICED_RISE, (SIGMAS + 1) * noise / np.sqrt(reach + 1)):
        return []
    curve, step = whole_curve(view), int(rows.first_step[best])
    training = curve.height[curve.step >= step]
    third = max(len(training) // 3, 1)
    if not median(training[-third:]) < median(training[:third]):
        return []
    lowest, latest = float(rows.mean[best]), float(rows.mean[-1])
    return [
        finding(
            view,
            "overfitting",
            "warning" if rise >= WARNED_RISE else "info",
            (step, int(rows.last_step[-1])),
            active=True,
            summary=f"The validation loss has risen from {number(lowest)} to {number(latest)} "
            f"since step {step:,}, while the training loss fell.",
            evidence={"metric": name, "best": lowest, "best_step": step, "latest": latest},
            advice=f"Keep the checkpoint from step {step:,}. Stop early, or add data or regularisation.",
        )
    ]
