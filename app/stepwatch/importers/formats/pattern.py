"""Any other text, through a regular expression whose named groups are the fields."""

import re

from stepwatch.importers.cells import clock_in
from stepwatch.importers.formats.console import Dialect
from stepwatch.importers.lines import Line
from stepwatch.importers.log import Log
from stepwatch.importers.records import Records


class UserPattern(Dialect):
    NAME = "text, by --pattern"

    def __init__(self, log: Log, pattern: re.Pattern[str]) -> None:
        super().__init__(log)
        self.STEP_LINE = pattern
        self._records = Records(log)
        self._records.choose_axis([dict.fromkeys(pattern.groupindex, str(each)) for each in (1, 2)])

    def step_line(self, line: Line, found: re.Match[str]) -> None:
        # Greedy groups such as [\d.]+ or \S+ take the punctuation after a number too.
        fields: dict[str, object] = {
            name: text.strip().rstrip(",;.") for name, text in found.groupdict().items() if text is not None
        }
        for name in fields:
            after = line.text[found.end(name) : found.end(name) + 3]
            if found[name][-1:].isdigit() and re.match(r"[eE][-+]?\d", after):
                fields[name] = found[name] + re.match(r".[-+]?\d+", line.text[found.end(name) :])[0]  # type: ignore[index]
        if not fields.keys() & {"time", "timestamp"} and (time := clock_in(line.text[:60])):
            fields["timestamp"] = time
        self._records.add(line.number, fields)

    def other_line(self, line: Line) -> None:
        if re.search(r"loss\W{0,3}(?:nan|inf)\b", line.text, re.IGNORECASE):
            self.log.notes.add(
                "the pattern misses a line whose loss is not finite: use \\S+ for it", line.number
            )
