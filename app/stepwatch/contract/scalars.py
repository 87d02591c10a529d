"""The spellings of numbers and times on the wire."""

import math
from datetime import UTC, datetime

from stepwatch.contract.errors import Invalid
from stepwatch.contract.limits import shown

MILLISECONDS_ABOVE = 1e11
LATEST_TIME = 253_402_300_799.0  # The end of the year 9999.


def parse_number(field: str, value: object) -> float:
    """A number, a boolean, or a number in quotes, non-finite ones included."""
    if isinstance(value, int | float) or (isinstance(value, str) and "_" not in value):
        try:
            return float(value)
        except (ValueError, OverflowError):
            pass
    raise Invalid(f"{field} must be a number; got {shown(value)}.")


def parse_time(field: str, value: object) -> float:
    """Unix seconds, rounded to the millisecond, from Unix seconds, Unix milliseconds or ISO 8601."""
    try:
        seconds = parse_number(field, value)
        if seconds > MILLISECONDS_ABOVE:
            seconds /= 1000
    except Invalid:
        seconds = _iso_seconds(value)
    if isinstance(value, bool) or not 0 <= seconds <= LATEST_TIME:
        raise Invalid(
            f"{field} must be Unix seconds, Unix milliseconds or ISO 8601, in the years 1970 to 9999; "
            f"got {shown(value)}."
        )
    return round(seconds * 1000) / 1000


def _iso_seconds(value: object) -> float:
    if not isinstance(value, str):
        return math.nan
    try:
        moment = datetime.fromisoformat(value.strip())
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        return math.nan


def spell_number(value: float) -> float | str:
    """A value as strict JSON carries it."""
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
