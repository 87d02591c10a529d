"""Matches the tickets of a job's processes to launches, and launches to runs and attempts.

A launch is one start of all ranks, and so one attempt. The state holds the recent launches of one key.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from stepwatch.contract.limits import MAX_RANK

STATE_FORMAT = 1
_MOST_LAUNCHES = 50
_MOST_MEMBERS = 4096  # Older launches are forgotten past this, so that a join stays cheap.
_LATE_SECONDS = 5.0

_Name = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9._-]{1,128}$(?!\n)")]
_Mark = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9._-]{0,128}$(?!\n)")]
_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_RANK)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e10)]


class Ticket(msgspec.Struct):
    """See `stepwatch.client.tickets.Ticket`. Unknown fields are ignored, so a newer client can join."""

    key: _Name
    run: _Name
    member: _Name
    shape: _Name
    rank: _Count = 0
    age: _Seconds = 0.0  # In place of its time, since nodes' clocks differ.
    fixed: bool = False
    agreed: bool = False
    job: _Mark = ""
    agent: _Mark = ""
    restarts: _Count = 0
    requeues: _Count = 0
    program: _Mark = ""
    elastic: bool = False
    startup: _Seconds = 0.0
    spread: _Seconds = 1800.0


@dataclass
class Launch:
    run: str
    attempt: int
    shape: str
    job: str
    program: str
    requeues: int
    started: float
    first_init: float
    members: dict[str, str] = field(default_factory=dict)  # By rank.
    agents: dict[str, int] = field(default_factory=dict)  # Each torchrun's count of restarts.


class Seating:
    def __init__(self, state: dict[str, Any] | None, now: float) -> None:
        self._now = now
        known = state is not None and state.get("format") == STATE_FORMAT
        self._launches = [Launch(**launch) for launch in state["launches"]] if state and known else []

    def state(self) -> dict[str, Any]:
        launches = self._launches[-_MOST_LAUNCHES:]
        while len(launches) > 2 and sum(len(launch.members) for launch in launches) > _MOST_MEMBERS:
            del launches[0]
        return {"format": STATE_FORMAT, "launches": [vars(launch) for launch in launches]}

    def find(self, ticket: Ticket) -> Launch | None:
        """The launch that this process has joined, or belongs to."""
        for launch in self._launches:
            if launch.members.get(str(ticket.rank)) == ticket.member:
                return launch
        started = self._now - ticket.age - ticket.startup
        fitting = [launch for launch in self._launches if _fits(ticket, started, launch)]
        return min(fitting, key=lambda launch: abs(launch.started - started), default=None)

    def seat(self, ticket: Ticket, stored_attempt: int | None) -> Launch | None:
        """None asks the process to wait. `stored_attempt` is the newest of `ticket.run` in the store."""
        if (launch := self.find(ticket)) is None:
            run = self._continued_run(ticket, stored_attempt)
            if run is None and ticket.elastic and self._launches:
                return None
            launch = self._open(ticket, run, stored_attempt)
        if not ticket.agreed:
            launch.members[str(ticket.rank)] = ticket.member
        if ticket.agent:
            launch.agents[ticket.agent] = ticket.restarts
        return launch

    def _continued_run(self, ticket: Ticket, stored_attempt: int | None) -> str | None:
        if ticket.fixed:
            return ticket.run
        for launch in reversed(self._launches):
            if ticket.agent in launch.agents or (ticket.job and ticket.job == launch.job):
                return launch.run
        current = [launch.run for launch in self._launches if launch.requeues == ticket.requeues]
        if ticket.restarts and not ticket.agent and current:
            return current[-1]
        # A requeued script starts its programs again in order, and may skip those that had finished.
        for launch in self._launches:
            same_program = launch.requeues < ticket.requeues and launch.program == ticket.program
            if same_program and launch.run not in current:
                return launch.run
        if not self._launches and stored_attempt is not None and (ticket.requeues or ticket.restarts):
            return ticket.run  # Its launches are older than the state's lifetime.
        return None

    def _open(self, ticket: Ticket, run: str | None, stored_attempt: int | None) -> Launch:
        earlier = [launch for launch in self._launches if launch.run == (run or ticket.run)]
        attempts = [launch.attempt for launch in earlier]
        if stored_attempt is not None and run in (None, ticket.run):
            attempts.append(stored_attempt)
        # Synced after a later attempt of its run, it would hide that attempt's values.
        late = any(launch.first_init > self._now - ticket.age + _LATE_SECONDS for launch in earlier)
        if attempts and (run is None or late):
            run, attempts = f"{(run or ticket.run)[:120]}-{ticket.member[:6]}", []
        launch = Launch(
            run=run or ticket.run,
            attempt=max(attempts, default=-1) + 1,
            shape=ticket.shape,
            job=ticket.job,
            program=ticket.program,
            requeues=ticket.requeues,
            started=self._now - ticket.age - ticket.startup,
            first_init=self._now - ticket.age,
        )
        self._launches.append(launch)
        return launch


def _fits(ticket: Ticket, started: float, launch: Launch) -> bool:
    if launch.shape != ticket.shape or launch.requeues != ticket.requeues:
        return False
    return ticket.agreed or (
        str(ticket.rank) not in launch.members
        and launch.agents.get(ticket.agent, ticket.restarts) == ticket.restarts
        and abs(started - launch.started) <= ticket.spread
    )
