"""Where the processes of a job agree on their run and attempt."""

from dataclasses import dataclass
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from stepwatch.contract.errors import Invalid, NoSuchRun
from stepwatch.contract.limits import MAX_STEP, check_run_id
from stepwatch.server.replies import JsonReply
from stepwatch.server.seating import Launch, Seating, Ticket
from stepwatch.server.services import services
from stepwatch.store import Store

router = APIRouter(prefix="/api/v1/launches", tags=["ingestion"])


@dataclass
class Seat:
    run: str | None
    attempt: int | None
    wait: bool


_SCHEMA = msgspec.json.schema(Ticket)["$defs"]["Ticket"]
_BODY = {"requestBody": {"required": True, "content": {"application/json": {"schema": _SCHEMA}}}}


@router.post("", response_model=Seat, openapi_extra=_BODY)
async def join_launch(request: Request) -> Response:
    """For the Python client: says which run and attempt a process belongs to. Safe to retry."""
    ticket, now = await services(request).bodies.read(request, _parse_ticket)
    launch = await services(request).in_editor(lambda: _seat(services(request).store, ticket, now))
    return JsonReply(Seat(launch.run, launch.attempt, False) if launch else Seat(None, None, True))


def _parse_ticket(body: Any, now: float) -> tuple[Ticket, float]:
    try:
        ticket = msgspec.convert(body, Ticket)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Invalid(f"{error}.") from None
    check_run_id(ticket.run)
    return ticket, now


def _seat(store: Store, ticket: Ticket, now: float) -> Launch | None:
    launch = Seating(store.launches.get(ticket.key), now).find(ticket)
    if launch is not None and ticket.agreed and (not ticket.agent or ticket.agent in launch.agents):
        return launch  # There is nothing to write.
    stored_attempt = _newest_attempt(store, ticket.run) if launch is None else None
    if stored_attempt == MAX_STEP:
        raise Invalid(f"Run {ticket.run!r} has no attempt left after {MAX_STEP}.")

    def change(state: dict[str, Any] | None) -> dict[str, Any]:
        nonlocal launch
        seating = Seating(state, now)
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
