"""Findings across polls: the same episode keeps its id, and each change raises one alert."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import msgspec

from stepwatch.analytics import Diagnosis, Finding, diagnose, reconcile
from stepwatch.contract.errors import DatabaseAway
from stepwatch.server import alerts
from stepwatch.server.services import Services
from stepwatch.store import RunView
from stepwatch.store.assessments import Alert

FINDINGS_KEY = "findings"
ALERTING_SEVERITIES = ("warning", "critical")
ALERTING_ENDS = ("finished", "preempted", "failed")


@dataclass(frozen=True)
class _Shown:
    """What is stored for a run. `alerted` counts each id's alerts: an odd count means that it is open."""

    findings: list[Finding] = field(default_factory=list)
    alerted: dict[str, int] = field(default_factory=dict)
    end: str | None = None


def _decoded(document: str | None) -> _Shown:
    return _Shown() if document is None else msgspec.json.decode(document, type=_Shown)


def _is_alarming(finding: Finding) -> bool:
    return finding.active and finding.severity in ALERTING_SEVERITIES


def _outline(findings: Sequence[Finding]) -> set[tuple[str, bool, str]]:
    return {(finding.id, finding.active, finding.severity) for finding in findings}


@dataclass(frozen=True)
class Observation:
    """A diagnosis with what is needed to record it once its snapshot is closed."""

    diagnosis: Diagnosis
    subject: alerts.Subject
    run_key: int
    version: int
    end: str | None  # The attempt and how it ended.
    is_history: bool
    stored: _Shown


def _is_history(view: RunView) -> bool:
    """An old log's troubles are not news. An importer does not know when its job ended."""
    return view.status == "imported" or (view.status in ALERTING_ENDS and view.attempts[-1].ended_at is None)


def observe(
    services: Services,
    view: RunView,
    diagnosed: Callable[[list[Finding]], Diagnosis],
    fresh: bool = True,
    background: bool = False,
) -> Observation:
    """`diagnosed` is given the findings shown so far, unless another caller's result can be shared."""
    stored = _decoded(view.shown_findings())

    def look() -> Observation:
        subject = alerts.Subject(view.id, view.settings.get("name") or view.id, view.created_at, view.status)
        end = f"{view.attempts[-1].attempt} {view.status}" if view.status in ALERTING_ENDS else None
        return Observation(
            diagnosed(stored.findings), subject, view.key, view.version, end, _is_history(view), stored
        )

    return replace(services.memo.get(view, FINDINGS_KEY, look, fresh, background), stored=stored)


def current_findings(services: Services, run_id: str, fresh: bool = True) -> Diagnosis:
    with services.store.read(run_id) as view:
        seen = observe(services, view, lambda previous: diagnose(view, previous=previous), fresh)
    return record(services, seen, always=False)


def record(services: Services, seen: Observation, always: bool) -> Diagnosis:
    """The diagnosis with lasting ids. Stored if an episode changed, or with `always` if anything did."""
    before = seen.stored
    findings = reconcile(before.findings, seen.diagnosis.findings)

    def change(document: str | None) -> tuple[str, list[Alert]]:
        nonlocal findings
        previous = _decoded(document)
        findings = reconcile(previous.findings, seen.diagnosis.findings)
        after, raised = _advance(services, seen, previous, findings)
        return msgspec.json.encode(after).decode(), raised

    changed = findings != before.findings if always else _outline(findings) != _outline(before.findings)
    if changed or seen.end != before.end:
        try:
            services.store.assessments.update_findings(seen.run_key, seen.version, change)
        except DatabaseAway:  # A full disk must not hide the findings.
            if always:
                raise
    return replace(seen.diagnosis, findings=findings)


def _advance(
    services: Services, seen: Observation, previous: _Shown, findings: list[Finding]
) -> tuple[_Shown, list[Alert]]:
    if not services.settings.webhook_url or seen.is_history:
        return _Shown(findings, previous.alerted, seen.end), []
    address, alerted, raised = services.settings.url, dict(previous.alerted), []
    known = {finding.id: replace(finding, active=False) for finding in previous.findings}
    for finding in (known | {finding.id: finding for finding in findings}).values():
        count = alerted.get(finding.id, 0)
        if _is_alarming(finding) != bool(count % 2):
            alerted[finding.id] = count + 1
            # When a run ends its findings stop being current; that does not mean they were put right.
            if _is_alarming(finding) or seen.end is None:
                raised.append(alerts.about_finding(seen.subject, address, finding, count))
    if seen.end is not None and seen.end != previous.end:
        raised.append(alerts.about_end(seen.subject, address, seen.end, seen.diagnosis.verdict))
    return _Shown(findings, alerted, seen.end), raised
