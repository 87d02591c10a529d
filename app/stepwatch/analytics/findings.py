"""A finding, and how findings keep their identity from one look at a run to the next."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from stepwatch.analytics.stats import figure
from stepwatch.analytics.units import listed
from stepwatch.analytics.view import RunView

Severity = Literal["info", "warning", "critical"]
SEVERITY_ORDER = {"ok": 0, "info": 1, "warning": 2, "critical": 3}

# Kinds that describe the present and leave no trace in the logged values.
LIVE_KINDS = frozenset(
    {
        "stalled",
        "rank_lost",
        "deadline_at_risk",
        "memory_pressure",
        "clipping_saturated",
        "staleness_exceeded",
    }
)
_MOST_REMEMBERED = 50


@dataclass(frozen=True)
class FindingCost:
    slowdown: float | None = None  # Step time with the fault ÷ step time without it.
    seconds: float | None = None  # Wall time lost so far.


@dataclass(frozen=True)
class Finding:
    id: str
    kind: str
    severity: Severity
    active: bool
    ranks: list[int]
    nodes: list[str]
    attempt: int
    first_step: int | None
    last_step: int | None
    first_time: float | None
    last_time: float | None
    summary: str
    evidence: dict[str, Any]
    advice: str
    cost: FindingCost = field(default_factory=FindingCost)


@dataclass(frozen=True)
class Diagnosis:
    verdict: str
    severity: Literal["ok", "info", "warning", "critical"]  # The worst of what is wrong now.
    findings: list[Finding]  # Worst first.


def finding(
    view: RunView,
    kind: str,
    severity: Severity,
    steps: tuple[int | None, int | None],
    *,
    active: bool,
    summary: str,
    advice: str,
    evidence: Mapping[str, Any],
    ranks: Sequence[int] = (),
    nodes: Sequence[str] | None = None,
    attempt: int | None = None,
    times: tuple[float | None, float | None] | None = None,
    slowdown: float | None = None,
    seconds: float | None = None,
    subject: str = "",
) -> Finding:
    """Fills in what follows from the run: times, attempt, nodes, lost seconds and the id.

    `subject` tells apart findings of one kind that share ranks and steps.
    """
    first, last = (None if step is None else int(step) for step in steps)
    if first is not None and last is not None and len(view.clock):
        # A bucket begins at a round step, which can be before the run does.
        first = max(first, min(last, int(view.clock.first_step.min())))
    if attempt is None:
        attempt = view.attempt if last is None else view.attempt_of(last)
    if times is None:
        times = (None, None) if first is None or last is None else (view.time_of(first), view.time_of(last))
    ranks = sorted(int(rank) for rank in ranks)
    nodes = nodes_of(view, ranks, attempt) if nodes is None else sorted(set(nodes))
    evidence = {name: _plain(value) for name, value in evidence.items()} | (
        {"subject": subject} if subject else {}
    )
    key = f"{view.facts.id}/{kind}/{subject}/{attempt}/{first}/{ranks}/{nodes}"
    return Finding(
        *(_digest(key), kind, severity, bool(active), ranks, list(nodes), attempt, first, last),
        *(figure(times[0]), figure(times[1]), summary, evidence, advice),
        FindingCost(figure(slowdown), figure(seconds) if (seconds or 0) >= 0 else None),
    )


def _digest(key: str) -> str:
    return hashlib.blake2s(key.encode(errors="replace"), digest_size=6).hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return figure(float(f"{value:.6g}")) if isinstance(value, float) else value


def nodes_of(view: RunView, ranks: Sequence[int], attempt: int) -> list[str]:
    known = view.ranks_by_attempt.get(attempt, {})
    return sorted({node for rank in ranks if rank in known and (node := known[rank].node)})


def named(ranks: Sequence[int], nodes: Sequence[str]) -> str:
    """`Rank 5 on gpu-02` or `Ranks 4 and 5`."""
    return f"Rank{'s' * (len(ranks) > 1)} {listed(ranks)}" + (f" on {listed(nodes, 3)}" if nodes else "")


def worst_first(findings: Sequence[Finding]) -> list[Finding]:
    return sorted(
        findings,
        key=lambda each: (
            not each.active,
            -SEVERITY_ORDER[each.severity],
            -(each.cost.slowdown or 0),
            -(each.last_step or 0),
        ),
    )


def _same_episode(old: Finding, new: Finding) -> bool:
    if old.id == new.id:
        return True
    if old.kind != new.kind or old.evidence.get("subject") != new.evidence.get("subject"):
        return False
    if old.kind in LIVE_KINDS and not old.active and new.active:
        return False  # It cleared, so this is another time.
    if old.kind == "stalled":  # Who is to blame may become clear only later.
        return old.attempt == new.attempt and old.first_step == new.first_step
    blamed = old.ranks or old.nodes or new.ranks or new.nodes
    shared = set(old.ranks) & set(new.ranks) if old.ranks and new.ranks else set(old.nodes) & set(new.nodes)
    if blamed and not shared and old.kind != "non_finite":
        return False
    if old.first_step is None or old.last_step is None or new.first_step is None or new.last_step is None:
        return old.attempt == new.attempt
    overlap = old.first_step <= new.last_step and new.first_step <= old.last_step
    # These look only at the newest steps, which may all be new since the last look.
    sliding = old.kind in LIVE_KINDS or old.kind == "plan_mismatch"
    return overlap or (sliding and old.active and new.active and old.attempt == new.attempt)


def reconcile(previous: Sequence[Finding], current: Sequence[Finding]) -> list[Finding]:
    """`current` with the ids that its episodes had in `previous`, plus live episodes that have cleared."""
    taken = {each.id for each in previous}
    unmatched = sorted(previous, key=lambda each: not each.active)
    merged = []
    for new in worst_first(current):
        alike = (each for each in unmatched if _same_episode(each, new))
        old = min(alike, key=lambda each: each.id != new.id, default=None)
        if old is None:
            while new.id in taken:
                new = replace(new, id=_digest(new.id))
        else:
            unmatched.remove(old)
            new = _continued(old, new)
        taken.add(new.id)
        merged.append(new)
    cleared = [replace(each, active=False) for each in unmatched if each.kind in LIVE_KINDS]
    cleared.sort(key=lambda each: -(each.last_time or 0))
    return worst_first(merged + cleared[:_MOST_REMEMBERED])


def _continued(old: Finding, new: Finding) -> Finding:
    new = replace(new, id=old.id)
    # A warning that hovers at its threshold stays one until it falls below the level worth a mention.
    if old.active and new.active and old.severity != "info" and new.severity == "info":
        new = replace(new, severity="warning")
    if old.kind in LIVE_KINDS and (old.first_step or 0) < (new.first_step or 0):
        new = replace(new, first_step=old.first_step, first_time=old.first_time)
    return new
