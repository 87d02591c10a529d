"""The loss has stopped improving. Every run ends so, which is why this is only for information."""

import numpy as np

from stepwatch.analytics.findings import Finding, finding
from stepwatch.analytics.learning import TREND_SIGMAS, trend_sigmas
from stepwatch.analytics.loss_curve import whole_curve
from stepwatch.analytics.loss_episodes import divergence
from stepwatch.analytics.stats import median, spread
from stepwatch.analytics.units import number
from stepwatch.analytics.view import RunView

SHARES = (1.0, 0.8, 0.65, 0.5, 0.4, 0.3)  # Of the run; a shorter flat stretch is no plateau.
FEWEST_POINTS = 60
SMALLEST_GAIN = 0.002  # A steady gain below this is none.
LARGEST_HIDDEN_GAIN = 0.02  # Noise that could hide a larger gain leaves the question open.


def detect(view: RunView) -> list[Finding]:
    curve, start = whole_curve(view), None
    for share in SHARES[::-1]:
        first = len(curve) - int(len(curve) * share)
        heights = curve.height[first:]
        if len(heights) < FEWEST_POINTS:
            continue
        quarter = len(heights) // 4
        gain = median(heights[:quarter]) - median(heights[-quarter:])
        hidden = 2 * spread(np.diff(heights)) / np.sqrt(quarter)
        steady = abs(trend_sigmas(curve.step[first:], heights)) > TREND_SIGMAS
        if abs(gain) > (SMALLEST_GAIN if steady else max(hidden, SMALLEST_GAIN)):
            break
        start = first if hidden <= LARGEST_HIDDEN_GAIN else start
    if start is None or divergence(view) is not None:
        return []
    level, step = median(curve.loss[start:]), int(curve.step[start])
    return [
        finding(
            view,
            "plateau",
            "info",
            (step, view.newest_step),
            active=True,
            summary=f"The loss has stayed at about {number(level)} since step {step:,}.",
            evidence={"loss": level, "share_of_run": 1 - start / len(curve)},
            advice="Lower the learning rate, or stop here."
            if start
            else "Unless it resumed near its end, check the learning rate and that gradients reach "
            "the weights.",
        )
    ]
