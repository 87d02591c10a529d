"""Refusals whose messages are safe to show to the caller."""


class Refusal(Exception):
    """A request that was not carried out, and stored nothing."""

    status = 400


class Invalid(Refusal, ValueError):
    """A field is wrong. The message names it."""

    status = 422


class NoSuchRun(Refusal):
    status = 404

    def __init__(self, run_id: str) -> None:
        super().__init__(f"There is no run {run_id!r}.")


class RunDeleted(Refusal):
    status = 410

    def __init__(self, run_id: str) -> None:
        super().__init__(f"Run {run_id!r} was deleted. A PUT to the run starts it again.")


class TooLarge(Refusal):
    status = 413


class Busy(Refusal):
    status = 429


class DatabaseAway(Refusal):
    status = 503
