"""A run's headline figures, stored so that the run list and Prometheus read no values."""

from dataclasses import dataclass, field

import numpy as np

from stepwatch.analytics import Analytics, Diagnosis
from stepwatch.analytics.findings import SEVERITY_ORDER
from stepwatch.store import RunView

SPARKLINE_POINTS = 64


@dataclass(frozen=True)
class Summary:
    as_of: float
    status: str
    verdict: str
    severity: str
    steps: int | None = None
    planned_steps: float | None = None
    progress: float | None = None
    eta: float | None = None
    eta_low: float | None = None
    eta_high: float | None = None
    eta_at: float | None = None
    loss: float | None = None
    loss_direction: str | None = None
    stability: float | None = None
    throughput: float | None = None
    tokens_per_second: float | None = None
    step_time: float | None = None
    efficiency: float | None = None
    efficiency_basis: str | None = None
    mfu: float | None = None
    goodput: float | None = None
    active_findings: dict[str, int] = field(default_factory=dict)  # By severity.
    sparkline: list[float | None] = field(default_factory=list)

    def sort_keys(self) -> dict[str, float | None]:
        figures = {name: getattr(self, name) for name in ("progress", "eta", "loss", "efficiency")}
        rate = self.throughput if self.tokens_per_second is None else self.tokens_per_second
        return figures | {"severity": SEVERITY_ORDER[self.severity], "throughput": rate}


def summarise(view: RunView, analytics: Analytics, diagnosis: Diagnosis) -> Summary:
    performance = analytics.performance
    active: list[str] = [finding.severity for finding in diagnosis.findings if finding.active]
    return Summary(
        as_of=round(view.now, 3),
        status=view.status,
        verdict=diagnosis.verdict,
        severity=diagnosis.severity,
        steps=analytics.session.total_steps,
        planned_steps=performance.planned_steps,
        progress=performance.progress,
        eta=performance.estimated_completion_time,
        eta_low=performance.eta_low,
        eta_high=performance.eta_high,
        eta_at=performance.eta_at,
        loss=performance.avg_loss if isinstance(performance.avg_loss, float) else None,
        loss_direction=performance.loss_direction,
        stability=performance.training_stability,
        throughput=performance.cluster_throughput,
        tokens_per_second=performance.tokens_per_second,
        step_time=None if performance.avg_batch_time_ms is None else performance.avg_batch_time_ms / 1000,
        efficiency=performance.throughput_efficiency,
        efficiency_basis=performance.efficiency_basis,
        mfu=performance.mfu,
        goodput=analytics.goodput.ratio,
        active_findings={severity: active.count(severity) for severity in SEVERITY_ORDER if severity != "ok"},
        sparkline=_sparkline(view),
    )


def _sparkline(view: RunView) -> list[float | None]:
    if view.loss_metric is None:
        return []
    rows, level = view.kept.buckets(view.loss_metric, SPARKLINE_POINTS)
    means = rows.across_attempts(level).mean.tolist() if len(rows) else []
    return [float(f"{mean:.5g}") if np.isfinite(mean) else None for mean in means]
