"""A rank has gone silent while others report. Silence is by arrival, so nodes' clocks play no part."""

from stepwatch.analytics.findings import Finding, finding, named, nodes_of
from stepwatch.analytics.units import duration
from stepwatch.analytics.view import RunView
from stepwatch.contract.metrics import LIVE_STATUSES
from stepwatch.data.run import Rank


def silent_ranks(view: RunView) -> list[Rank]:
    if view.replayed or view.status not in LIVE_STATUSES or not view.ranks:
        return []
    limit, newest = view.facts.stall_after, max(rank.last_seen for rank in view.ranks)
    before = min(view.facts.now - limit, newest - limit / 2)
    return [rank for rank in view.ranks if rank.last_seen < before and rank.status is None]


def detect(view: RunView) -> list[Finding]:
    if not (silent := silent_ranks(view)):
        return []
    ranks = [rank.rank for rank in silent]
    first = min(silent, key=lambda rank: rank.last_seen)
    step, silence = (
        first.step if first.step is not None else first.heartbeat_step,
        view.facts.now - first.last_seen,
    )
    at = "" if step is None else f" after step {step:,}"
    return [
        finding(
            view,
            "rank_lost",
            "critical",
            (step, step if view.newest_step is None else max(view.newest_step, step or 0)),
            active=True,
            ranks=ranks,
            attempt=view.attempt,
            times=(first.last_seen, view.facts.now),
            summary=f"{named(ranks, nodes_of(view, ranks, view.attempt))} went silent{at}, "
            f"{duration(silence)} ago, while others kept reporting.",
            evidence={
                "phase": first.phase,
                "silent_seconds": silence,
                "reporting_ranks": len(view.ranks) - len(ranks),
            },
            advice="Check whether its process was killed (dmesg shows the out-of-memory killer) or "
            "its node is down.",
        )
    ]
