"""Events, and the word that an attempt has ended."""

from typing import Any

from stepwatch.contract.errors import Invalid
from stepwatch.contract.limits import MAX_TEXT_LENGTH, check_integer, check_text, shown, storable
from stepwatch.contract.metrics import END_STATUSES
from stepwatch.contract.scalars import parse_time
from stepwatch.data.run import Event
from stepwatch.data.writes import Finish
from stepwatch.intake.batches import check_rank
from stepwatch.intake.body import check_object, optional


def parse_event(body: Any, now: float) -> Event:
    given = check_object("An event", body, ("kind", "time", "step", "rank", "node", "message"))
    if not check_text("kind", given.get("kind")):
        raise Invalid("kind must not be empty.")
    return Event(
        kind=given["kind"],
        time=optional({"time": now} | given, "time", parse_time),
        step=optional(given, "step", check_integer),
        rank=optional(given, "rank", check_rank),
        node=optional(given, "node", check_text),
        message=optional(given, "message", lambda field, text: check_text(field, text, MAX_TEXT_LENGTH)),
    )


def parse_finish(body: Any, now: float) -> Finish:
    given = check_object("The body", body, ("status", "attempt", "rank", "time", "error"))
    status = "finished" if given.get("status") is None else given["status"]
    if status not in END_STATUSES:
        raise Invalid(f"status must be one of {', '.join(END_STATUSES)}; got {shown(status)}.")
    return Finish(
        status=status,
        time=optional({"time": now} | given, "time", parse_time),
        attempt=optional(given, "attempt", check_integer),
        rank=optional(given, "rank", check_rank),
        error=optional(given, "error", _traceback),
    )


def _traceback(field: str, text: Any) -> str:
    """Its end, with what no database holds replaced: an odd message must not hide that a job failed."""
    return storable(text[-MAX_TEXT_LENGTH:]) if isinstance(text, str) else check_text(field, text)
