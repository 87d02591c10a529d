"""One small pure detector for each kind of finding."""

from dataclasses import replace

from stepwatch.analytics.detectors import (
    clipping_saturated,
    communication_bound,
    deadline_at_risk,
    diverging,
    gpu_errors,
    gpu_throttled,
    input_bound,
    loss_spike,
    memory_leak,
    memory_pressure,
    non_finite,
    overfitting,
    plan_mismatch,
    plateau,
    rank_lost,
    slowdown,
    stage_imbalance,
    staleness_exceeded,
    stalled,
    straggler,
    uneven_load,
)
from stepwatch.analytics.findings import Finding
from stepwatch.analytics.view import RunView

LEAST_LOST_SECONDS = 1.0  # Below this, slow steps that single out no rank are not worth a warning.

# Each of these names a cause of slow steps; `slowdown` reports only what they leave unexplained.
_CAUSES = (straggler, stage_imbalance, uneven_load, input_bound, communication_bound)
_OTHERS = (
    *(rank_lost, stalled, non_finite, diverging, loss_spike, overfitting, plateau),
    *(gpu_errors, gpu_throttled, memory_leak, memory_pressure),
    *(clipping_saturated, staleness_exceeded, plan_mismatch, deadline_at_risk),
)


def detect_all(view: RunView) -> list[Finding]:
    causes = [found for detector in _CAUSES for found in detector.detect(view)]
    others = [found for detector in _OTHERS for found in detector.detect(view)]
    return [_in_proportion(found) for found in causes + slowdown.detect(view, causes)] + others


def _in_proportion(found: Finding) -> Finding:
    """With steps of a millisecond, any hiccup of the machine is a large share of many steps."""
    trifling = not found.ranks and found.cost.seconds is not None and found.cost.seconds < LEAST_LOST_SECONDS
    return replace(found, severity="info") if trifling else found
