"""The loss has risen well above its best and is not on its way back. `loss_episodes` holds the thresholds."""

from stepwatch.analytics.findings import Finding, finding
from stepwatch.analytics.loss_episodes import divergence
from stepwatch.analytics.units import number
from stepwatch.analytics.view import RunView

CRITICAL_RISE = 0.25


def detect(view: RunView) -> list[Finding]:
    if (rise := divergence(view)) is None:
        return []
    began, ended = view.time_of(rise.first_step), view.time_of(rise.last_step)
    resumed = view.attempt_of(rise.first_step + view.spacing) != view.attempt_of(
        rise.first_step - 3 * view.spacing
    )
    return [
        finding(
            view,
            "diverging",
            "critical" if rise.height >= CRITICAL_RISE else "warning",
            (rise.first_step, rise.last_step),
            active=True,
            summary=f"The loss has risen from {number(rise.before)} to {number(rise.latest)} "
            f"since step {rise.first_step:,} and is not coming back.",
            evidence={"before": rise.before, "latest": rise.latest, "peak": rise.peak, "sigmas": rise.sigmas},
            advice="It began with a restart: check that the weights, optimizer state and data "
            "position were restored."
            if resumed
            else "Unless the data or the objective changed there, restart from before step "
            f"{rise.first_step:,} "
            "with a lower learning rate.",
            seconds=None if began is None or ended is None else max(ended - began, 0),
        )
    ]
