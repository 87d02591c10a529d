"""What the run does contradicts what was declared, so the figures that rest on the plan are wrong."""

from typing import Any

from stepwatch.analytics.efficiency import mfu, throughput_efficiency
from stepwatch.analytics.findings import Finding, Severity, finding
from stepwatch.analytics.progress import overran, planned_steps
from stepwatch.analytics.units import percent
from stepwatch.analytics.view import RunView

NOTICED_EXCESS = 1.001  # Less is rounding.
WARNED_EXCESS = 1.03


def detect(view: RunView) -> list[Finding]:
    found = []

    def add(field: str, severity: Severity, summary: str, advice: str, **evidence: Any) -> None:
        span = view.window_start if view.newest_step is not None else None, view.newest_step
        found.append(
            finding(
                view,
                "plan_mismatch",
                severity,
                span,
                active=True,
                summary=summary,
                advice=advice,
                evidence=evidence,
                subject=field,
            )
        )

    efficiency, utilisation = throughput_efficiency(view), mfu(view)[0] or 0
    if efficiency.basis == "declared" and (share := efficiency.share or 0) > NOTICED_EXCESS:
        add(
            "plan.peak_throughput",
            "warning" if share > WARNED_EXCESS else "info",
            f"Throughput is {percent(share)} of the declared peak, so the plan is wrong.",
            "Raise plan.peak_throughput, or check that `samples` counts one rank's and that "
            "replica_size is right.",
            throughput_efficiency=share,
        )
    if utilisation > NOTICED_EXCESS:
        add(
            "plan.peak_flops",
            "warning",
            f"Model FLOPs utilisation is {percent(utilisation)}, which no hardware reaches, so the "
            "plan is wrong.",
            "Check plan.flops_per_token or flops_per_sample, precision, peak_flops and devices_per_rank.",
            mfu=utilisation,
        )
    if overran(view):
        add(
            "plan.total_steps",
            "info" if view.status == "finished" else "warning",
            f"The run has done {view.steps_done:,} steps, past the {planned_steps(view):,} of its plan.",
            "Correct the plan to get an ETA. It counts optimizer steps, not micro-batches.",
            planned_steps=planned_steps(view),
        )
    if "distributed.num_workers" in view.config.declared and len(view.ranks) > view.declared_workers:
        add(
            "distributed.num_workers",
            "warning",
            f"{len(view.ranks):,} ranks report, but the run declares {view.declared_workers:,}.",
            "Correct distributed.num_workers, or check whether two jobs share this run's id.",
            reporting_ranks=len(view.ranks),
        )
    return found
