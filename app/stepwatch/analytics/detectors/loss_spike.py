"""The loss jumped far beyond the run's own noise. `loss_episodes` holds the thresholds."""

from stepwatch.analytics.findings import Finding, finding
from stepwatch.analytics.loss_episodes import Rise, spikes
from stepwatch.analytics.units import number
from stepwatch.analytics.view import RunView

MOST_FINDINGS = 20


def detect(view: RunView) -> list[Finding]:
    worst = sorted(spikes(view), key=lambda spike: (spike.harmless, spike.recovered, -spike.height))
    return [_describe(view, spike) for spike in worst[:MOST_FINDINGS]]


def _describe(view: RunView, spike: Rise) -> Finding:
    ending = (
        f"came back by step {spike.last_step + view.spacing:,}"
        if spike.recovered
        else "has not come back yet"
    )
    return finding(
        view,
        "loss_spike",
        "info" if spike.harmless else "warning",
        (spike.first_step, spike.last_step),
        active=not spike.recovered,
        summary=f"The loss jumped from {number(spike.before)} to {number(spike.peak)} "
        f"at step {spike.first_step:,} and {ending}.",
        evidence={
            "before": spike.before,
            "peak": spike.peak,
            "peak_step": spike.peak_step,
            "sigmas": spike.sigmas,
            "recovered": spike.recovered,
        },
        advice="If spikes keep coming, lower the learning rate, tighten gradient clipping, or "
        "inspect those batches."
        if spike.recovered
        else f"Keep the checkpoint from before step {spike.first_step:,} until the loss is back.",
    )
