"""How much of the hardware's capacity the run uses."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from stepwatch.analytics.gpu_readings import mean_reading
from stepwatch.analytics.peak_rates import peak_flops
from stepwatch.analytics.results import EfficiencyBasis
from stepwatch.analytics.stats import durations, figure, mean, product, ratio
from stepwatch.analytics.throughput import best_sustained_rate, rate_now
from stepwatch.analytics.timeline import speed_timeline
from stepwatch.analytics.view import RunView, shared

_COMPUTE_PHASES = ("forward_time", "backward_time", "update_time")


@dataclass(frozen=True)
class Efficiency:
    share: float | None = None
    basis: EfficiencyBasis | None = None
    maximum: float | None = None


def devices(view: RunView) -> float:
    return view.workers * float(view.plan.devices_per_rank or 1)


def _device_peak(view: RunView) -> tuple[float | None, str]:
    """One device's peak rate, or the reason that it is unknown."""
    if view.plan.peak_flops is not None:
        return view.plan.peak_flops, ""
    precision = view.plan.precision or "bf16"
    gpus = [gpu for gpu in view.gpus if gpu.rank is not None and gpu.name] or view.gpus
    names = Counter(gpu.name for gpu in gpus if gpu.name)
    if not names:
        return None, "Set plan.peak_flops, or report GPU readings with the GPU's name."
    total = 0.0
    for name, count in names.items():
        if (peak := peak_flops(name, precision)) is None:
            return None, f"The peak {precision} rate of {name} is not known. Set plan.peak_flops."
        total += peak * count
    return total / names.total(), ""


@shared
def mfu(view: RunView) -> tuple[float | None, str]:
    """Model FLOPs utilisation, or the reason that it is unknown."""
    plan = view.plan
    if plan.flops_per_token is None and plan.flops_per_sample is None:
        return None, "Set plan.flops_per_token or plan.flops_per_sample."
    achieved = product(rate_now(view, "tokens").cluster, plan.flops_per_token)
    if achieved is None:
        achieved = product(rate_now(view, "samples").cluster, plan.flops_per_sample)
    if achieved is None:
        return (
            None,
            f"Report {'tokens' if plan.flops_per_token else 'samples'} with at least two timed steps.",
        )
    peak, reason = _device_peak(view)
    return ratio(achieved, product(peak, devices(view))), reason


@shared
def throughput_efficiency(view: RunView) -> Efficiency:
    metric = "samples" if rate_now(view, "samples").cluster is not None else "tokens"
    rate, declared = rate_now(view, metric).cluster, view.plan.peak_throughput
    if rate is None:
        return Efficiency()
    if declared is not None:
        return Efficiency(ratio(rate, declared), "declared", float(declared))
    if (utilisation := mfu(view)[0]) is not None:
        return Efficiency(utilisation, "flops", ratio(rate, utilisation))
    best = best_sustained_rate(view, metric)
    return Efficiency(ratio(rate, best), "best_observed", best) if best else Efficiency()


def mean_duration(view: RunView, metric: str) -> float | None:
    """Over every rank and the steps that speed figures use."""
    rows = view.window_steps(metric)
    rows = rows[rows.last_step >= view.speed_start]
    return figure(mean(durations(rows.mean), rows.finite))


def step_seconds(view: RunView) -> float | None:
    reported = mean_duration(view, "step_time")
    return speed_timeline(view).pace if reported is None else reported


def efficiency_score(view: RunView) -> float | None:
    if view.status == "stalled":
        return None
    forward, backward, update = (mean_duration(view, phase) for phase in _COMPUTE_PHASES)
    # The update is small enough to go unreported; without the other two the share would be untrue.
    computing = None if forward is None or backward is None else forward + backward + (update or 0)
    shares = [ratio(computing, step_seconds(view)), ratio(mean_reading(view, "utilization_pct"), 100)]
    known = [share for share in shares if share is not None]
    return float(np.clip(min(known), 0, 1)) if known else None
