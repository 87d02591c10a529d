"""No step for too long. In a synchronous job the rank that hangs is the one that is not waiting."""

from collections import Counter

from stepwatch.analytics.detectors.rank_lost import silent_ranks
from stepwatch.analytics.findings import Finding, finding, named, nodes_of
from stepwatch.analytics.pauses import time_split
from stepwatch.analytics.units import duration
from stepwatch.analytics.view import RunView
from stepwatch.data.run import Rank

KNOWN_PAUSE_FACTOR = 2  # A checkpoint may take this many times the longest that the run has shown.
_STEP_ORDER = ("data", "forward", "backward", "gradient_sync", "update")
_WAITING = ("gradient_sync", "wait")


def detect(view: RunView) -> list[Finding]:
    facts = view.facts
    if view.status not in ("stalled", "lost"):
        return []
    idle = facts.now - (facts.step_seen or facts.last_seen or facts.now)
    silent = silent_ranks(view)
    gone = {rank.rank for rank in silent}
    beating = [rank for rank in view.ranks if rank.phase and rank.rank not in gone]
    if view.status == "stalled" and not silent and _in_a_known_pause(view, beating, idle):
        return []
    culprits = silent or (_behind(view, beating) if view.status == "stalled" else [])
    ranks = [rank.rank for rank in culprits]
    phases = Counter(rank.phase for rank in culprits or beating if rank.phase)
    phase = phases.most_common(1)[0][0] if phases else None
    at = "before its first step" if view.newest_step is None else f"after step {view.newest_step:,}"
    who = named(ranks, nodes_of(view, ranks, view.attempt))
    if view.status == "lost":
        summary = (
            "Nothing has arrived from the run for "
            f"{duration(facts.now - (facts.last_seen or facts.now))}, {at}."
        )
        advice = "The job was probably killed, or cannot reach this server. Check the scheduler and its logs."
    elif silent:
        summary = f"{who} went silent, and the run has made no step for {duration(idle)}."
        advice = "Restart from the last checkpoint, without that node if it is down."
    elif culprits:
        summary = (
            f"{who} {'hang' if len(ranks) > 1 else 'hangs'} in {phase} {at}: no step for {duration(idle)}."
        )
        advice = "Take its stack with `py-spy dump`, then restart from the last checkpoint."
    else:
        where = f", with every rank that reports in {phase}" if len(phases) == 1 else ""
        summary = f"The run has made no step for {duration(idle)} {at}{where}."
        advice = (
            "No rank stands out: suspect the network, or collectives that differ between ranks "
            "(NCCL_DEBUG=INFO)."
            if phase in _WAITING
            else "Take the ranks' stacks with `py-spy dump`. If this pause is normal, raise plan.stall_after."
        )
    ages = [
        (rank.phase_age or 0) + facts.now - (rank.heartbeat_seen or facts.now)
        for rank in culprits
        if rank.phase
    ]
    return [
        finding(
            view,
            "stalled",
            "critical",
            (view.newest_step, view.newest_step),
            active=True,
            ranks=ranks,
            attempt=view.attempt,
            times=(facts.now - idle, facts.now),
            summary=summary,
            evidence={
                "phase": phase,
                "phase_age": max(ages, default=None),
                "waiting_ranks": sum(rank.phase in _WAITING for rank in beating),
                "stall_after": facts.stall_after,
            },
            advice=advice,
            seconds=idle if view.status == "stalled" else None,
        )
    ]


def _in_a_known_pause(view: RunView, beating: list[Rank], idle: float) -> bool:
    """Whether the ranks are in a phase of the job's own, such as a checkpoint, for no longer than before."""
    busy = [rank for rank in beating if rank.phase not in _WAITING]
    if not busy or any(rank.phase in _STEP_ORDER for rank in busy):
        return False
    split = time_split(view)
    return bool(idle <= KNOWN_PAUSE_FACTOR * (split.scheduled + split.stray).max(initial=0))


def _behind(view: RunView, beating: list[Rank]) -> list[Rank]:
    """The ranks that the others wait for, if the heartbeats single any out."""
    busy = [rank for rank in beating if rank.phase not in _WAITING]
    if view.workers == 1 or (len(busy) < len(beating) and len({rank.phase for rank in busy}) <= 1):
        return busy

    # Waits can hide in other phases too. Then the culprit is the one that has come least far.
    def place(rank: Rank) -> tuple[int, int]:
        return rank.heartbeat_step or 0, _STEP_ORDER.index(rank.phase) if rank.phase in _STEP_ORDER else -1

    least = min(map(place, busy), default=None)
    hindmost = [rank for rank in busy if place(rank) == least]
    return hindmost if 2 * len(hindmost) <= len(beating) else []
