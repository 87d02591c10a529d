"""Names that mean something to the analytics."""

import re
from collections.abc import Collection

PHASE_METRICS = ("data_time", "forward_time", "backward_time", "gradient_sync_time", "update_time")
WAIT_METRICS = ("gradient_sync_time", "wait_time")
TIMING_METRICS = ("step_time", *PHASE_METRICS, "wait_time")
WELL_KNOWN_METRICS = (
    *("loss", "epoch", "grad_norm", "lr", "samples", "tokens"),
    *TIMING_METRICS,
    *("staleness", "gradient_bytes", "gradient_bytes_sent"),
)

GPU_FIELDS = (
    "utilization_pct",
    "memory_used_bytes",
    "memory_total_bytes",
    "temperature_c",
    "power_w",
    "power_limit_w",
    "sm_clock_mhz",
    "sm_clock_max_mhz",
    "throttle_reasons",
    "ecc_uncorrected",
    "energy_j",
)

# The kind of event that keeps an MLflow client's CPU, disk and network samples, which have no training step.
HOST_READINGS = "system_metrics"

# When ranks disagree on how an attempt ended, the later word wins.
END_STATUSES = ("imported", "finished", "preempted", "failed")
LIVE_STATUSES = ("running", "stalled", "lost")

# Best first, compared without case or punctuation.
_LOSS_NAMES = (
    "loss",
    "train loss",
    "train loss step",
    "training loss",
    "loss train",
    "loss train loss",
    "loss step",
    "lm loss",
    "train lm loss",
    "loss metrics global avg loss",
    "train total loss",
    "total loss",
    "batch loss",
    "train loss epoch",
    "epoch loss",
)
_LOSS_PREFERENCE = {name: place for place, name in enumerate(_LOSS_NAMES)}


def training_loss_name(names: Collection[str], declared: str | None = None) -> str | None:
    """The metric that is the training loss: the declared one, else `loss`, else the obvious one."""
    if declared is not None:
        return declared if declared in names else None
    if "loss" in names:
        return "loss"
    candidates = [
        (_LOSS_PREFERENCE[words], name)
        for name in names
        if "loss" in name.lower()
        and (words := " ".join(re.findall(r"[^\W_]+", name.lower()))) in _LOSS_PREFERENCE
    ]
    return min(candidates)[1] if candidates else None
