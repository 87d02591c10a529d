"""Finding a table's header, delimiter and decimal mark, and splitting its rows."""

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass

from stepwatch.importers import cells
from stepwatch.importers.lines import Line

_DELIMITERS = ",;\t| "
_MOST_TITLE_LINES = 50
_ROWS_CHECKED = 30


def split(text: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return text.split()
    if '"' not in text:
        return [cell.strip() for cell in text.split(delimiter)]
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return [text]


def is_remark(text: str) -> bool:
    """A comment, an empty row or a rule."""
    return text.lstrip(' "').startswith(("#", "//")) or not text.strip(',;\t|"-=+: \xa0')


def is_number(cell: str) -> bool:
    return cells.number(cell) is not None or cells.number(cell, ",") is not None


@dataclass(frozen=True)
class Layout:
    header_line: int
    delimiter: str
    names: list[str]
    rows: list[list[str]]  # The first few.
    decimal: str | None


def find_layout(head: list[Line], is_header: Callable[[list[str]], bool]) -> Layout | None:
    """The first line that names known columns and is followed by rows that fit it."""
    for place, line in enumerate(head[:_MOST_TITLE_LINES]):
        fits = []
        for delimiter in _DELIMITERS:
            names = split(line.text.lstrip("# "), delimiter)
            named = [name for name in names if name]
            if len(names) < 2 or not named or not is_header(names) or any(map(is_number, named[:2])):
                continue
            following = [each for each in head[place + 1 :] if not is_remark(each.text)]
            rows = [split(each.text, delimiter) for each in following]
            rows = [row for row in rows if row != names]
            if _fit(names, rows[:_ROWS_CHECKED], exact=delimiter in "| "):
                fits.append((delimiter != " ", len(names), delimiter, names, rows))
        if fits:
            *_, delimiter, names, rows = max(fits)
            decimal = cells.decimal_mark(cell for row in rows for cell in row)
            return Layout(line.number, delimiter, names, rows, decimal)
    return None


def _fit(names: list[str], rows: list[list[str]], exact: bool) -> bool:
    def is_data(row: list[str]) -> bool:
        wide = len(row) == len(names) if exact else len(row) > 1
        return wide and any(is_number(cell) or re.match(r"[\d\[]", cell) for cell in row)

    if exact and rows and sum(map(is_number, rows[0])) < len(names) / 2:
        return False
    # Under a title, the next row is the real header.
    return bool(rows) and is_data(rows[0]) and sum(map(is_data, rows)) >= len(rows) / 2
