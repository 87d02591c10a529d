"""Lists of JSON values to arrays: at once when they are plain numbers, else one by one."""

import math
import struct
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwatch.contract.limits import MAX_STEP, check_integer
from stepwatch.contract.scalars import LATEST_TIME, MILLISECONDS_ABOVE, parse_number, parse_time
from stepwatch.data.table import Floats, Ints

# Names the field of the value at a position, for an error message.
Field = Callable[[int], str]

_FEW = 8  # Up to here, a loop is cheaper than NumPy's calls.


def step_column(values: Sequence[Any], field: Field) -> Ints:
    many = _packed([values], len(values), "q") if len(values) > _FEW else None
    # Above 1, since true and false are no steps.
    if many is not None and many.min() > 1 and many.max() <= MAX_STEP:
        return many
    if set(map(type, values)) == {int} and min(values) >= 0 and max(values) <= MAX_STEP:
        return np.array(values, np.int64)
    return np.array([check_integer(field(i), value) for i, value in enumerate(values)], np.int64)


def time_column(values: Sequence[Any], field: Field) -> Floats:
    # Above 1, since true and false are no times.
    if (
        len(values) > _FEW
        and (seconds := _packed([values], len(values), "d")) is not None
        and seconds.min() > 1
    ):
        if seconds.max() > MILLISECONDS_ABOVE:
            seconds = np.where(seconds > MILLISECONDS_ABOVE, seconds / 1000, seconds)
        if seconds.max() <= LATEST_TIME:
            return np.rint(seconds * 1000) / 1000
    return np.array([math.nan if v is None else parse_time(field(i), v) for i, v in enumerate(values)])


def value_column(values: Sequence[Any], field: Field) -> tuple[Floats, NDArray[np.bool_] | None]:
    """The numbers, and which positions they came from if some were null."""
    if (numbers := _packed([values], len(values), "d")) is not None:
        return numbers, None
    numbers = np.array(
        [v if type(v) is float else parse_number(field(i), v) for i, v in enumerate(values) if v is not None],
        np.float64,
    )
    return numbers, None if len(numbers) == len(values) else np.array([v is not None for v in values])


def plain_matrix(columns: Collection[Sequence[Any]], length: int) -> Floats | None:
    """A row for each column, if all of them hold nothing but numbers and booleans."""
    numbers = _packed(columns, length, "d")
    return None if numbers is None else numbers.reshape(len(columns), length)


def _packed(columns: Collection[Sequence[Any]], length: int, code: str) -> NDArray[Any] | None:
    """Through `struct`, which is several times faster than NumPy at this and never reads text as a number."""
    if not columns or not length:
        return None
    layout = f"{length}{code}"
    try:
        return np.frombuffer(b"".join([struct.pack(layout, *column) for column in columns]), code)
    except (struct.error, OverflowError):
        return None
