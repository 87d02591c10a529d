"""Where the processes of a job agree on their run and attempt."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Request, Response

from stepwatch.contract.errors import Invalid, NoSuchRun
from stepwatch.contract.limits import MAX_RANK, MAX_STEP, check_run_id
from stepwatch.server.replies import JsonReply
from stepwatch.server.seating import Launch, Seating, Ticket
from stepwatch.server.services import services
from stepwatch.store import Store

router = APIRouter(prefix="/api/v1/launches", tags=["ingestion"])

_Name = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9._-]{1,128}$(?!\n)")]
_Mark = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9._-]{0,128}$(?!\n)")]
_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_RANK)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e10)]


class TicketBody(msgspec.Struct):
    """Unknown fields are ignored, so that a newer client can still join."""

    key: _Name
    run: _Name
    member: _Name
    shape: _Name
    rank: _Count = 0
    age: _Seconds = 0.0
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
class Seat:
    run: str | None
    attempt: int | None
    wait: bool


_SCHEMA = msgspec.json.schema(TicketBody)["$defs"]["TicketBody"]
_BODY = {"requestBody": {"required": True, "content": {"application/json": {"schema": _SCHEMA}}}}


@router.post("", response_model=Seat, openapi_extra=_BODY)
async def join_launch(request: Request) -> Response:
    """For the Python client: says which run and attempt a process belongs to. Safe to retry."""
    ticket = await services(request).bodies.read(request, _parse_ticket)
    launch = await services(request).in_editor(lambda: _seat(services(request).store, ticket))
    return JsonReply(Seat(launch.run, launch.attempt, False) if launch else Seat(None, None, True))


def _parse_ticket(body: Any, now: float) -> Ticket:
    try:
        given = msgspec.structs.asdict(msgspec.convert(body, TicketBody))
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Invalid(f"{error}.") from None
    check_run_id(given["run"])
    return Ticket(time=now - given.pop("age"), **given)


def _seat(store: Store, ticket: Ticket) -> Launch | None:
    launch = Seating(store.launches.get(ticket.key)).find(ticket)
    if launch is not None and ticket.agreed and (not ticket.agent or ticket.agent in launch.agents):
        return launch  # There is nothing to write.
    stored_attempt = _newest_attempt(store, ticket.run) if launch is None else None
    if stored_attempt == MAX_STEP:
        raise Invalid(f"Run {ticket.run!r} has no attempt left after {MAX_STEP}.")

    def change(state: dict[str, Any] | None) -> dict[str, Any]:
        nonlocal launch
        seating = Seating(state)
        launch = seating.seat(ticket, stored_attempt)
        return seating.state()

    store.launches.update(ticket.key, change)
    return launch


def _newest_attempt(store: Store, run_id: str) -> int | None:
    try:
        with store.read(run_id) as view:
            return view.attempts[-1].attempt if view.attempts else None
    except NoSuchRun:
        return None
