"""Runs every detector, and says in one sentence how the run is."""

from collections.abc import Sequence
from dataclasses import replace

from stepwatch.analytics import learning, progress
from stepwatch.analytics.detectors import detect_all
from stepwatch.analytics.findings import Diagnosis, Finding, reconcile
from stepwatch.analytics.units import duration
from stepwatch.analytics.view import RunView
from stepwatch.contract.metrics import LIVE_STATUSES

# What these say of the model stays true after the job has ended.
_OUTLIVE_THE_RUN = frozenset({"non_finite", "diverging", "overfitting", "plateau", "loss_spike"})
_LONGEST_ERROR = 160

NO_STEP_YET = "Waiting for the first step."
NO_STEP_IN_LOG = "The log holds no training step."


def diagnosis(view: RunView, previous: Sequence[Finding] = ()) -> Diagnosis:
    findings = detect_all(view)
    if view.status not in (*LIVE_STATUSES, "imported"):
        findings = [
            each if each.kind in _OUTLIVE_THE_RUN else replace(each, active=False) for each in findings
        ]
    findings = reconcile(previous, findings)
    worst = findings[0] if findings and findings[0].active else None
    severity = "critical" if view.status in ("failed", "lost") else worst.severity if worst else "ok"
    return Diagnosis(_verdict(view, findings), severity, findings)


def _verdict(view: RunView, findings: list[Finding]) -> str:
    serious = [each for each in findings if each.active and each.severity != "info"]
    earlier = sum(not each.active and each.severity != "info" for each in findings)
    state = _ending(view)
    if serious:
        others = sum(not _is_named_as_cause(each, serious[0]) for each in serious[1:])
        more = f" (and {others} more problem{'s' * (others > 1)})" if others else ""
        summary = serious[0].summary.removesuffix(".")
        if state is None:
            return f"{summary}{more}."
        lowered = summary if summary.startswith("GPU") else summary[0].lower() + summary[1:]
        return f"{state}; {lowered}{more}."
    history = f"{earlier} earlier problem{'s' * (earlier > 1)}" if earlier else ""
    if view.status == "finished":
        return f"{state}, with {history or 'no problem found'}."
    if state is not None:
        return f"{state}."
    if view.newest_step is None:
        return NO_STEP_IN_LOG if view.status == "imported" else NO_STEP_YET
    direction, left = learning.loss_direction(view), progress.eta(view).seconds
    notes = [
        f"the loss is {direction}"
        if direction
        else f"{view.steps_done:,} step{'s' * (view.steps_done != 1)} done"
    ]
    if left and view.status != "imported":
        notes.append(f"about {duration(left)} to go")
    if history:
        notes.append(f"{history} now over")
    return f"{'No problem now' if earlier else 'No problem found'}: {', '.join(notes)}."


def _is_named_as_cause(other: Finding, leading: Finding) -> bool:
    return (
        other.kind == leading.evidence.get("cause")
        and other.evidence.get("gpus") == leading.evidence.get("gpus")
        and set(other.nodes) <= set(leading.nodes)
    )


def _ending(view: RunView) -> str | None:
    """How the run stopped, if it has."""
    at = "before its first step" if view.newest_step is None else f"at step {view.newest_step:,}"
    if view.status == "failed":
        attempt = view.attempts[-1] if view.attempts else None
        who = f" on rank {attempt.failed_rank}" if attempt and attempt.failed_rank is not None else ""
        # A traceback names its cause on its last line.
        lines = (attempt.error or "").strip().splitlines() if attempt else []
        cause = lines[-1].strip()[:_LONGEST_ERROR].rstrip(".") if lines else ""
        return f"Failed {at}{who}" + (f": {cause}" if cause else "")
    return f"{view.status.capitalize()} {at}" if view.status in ("finished", "preempted") else None
