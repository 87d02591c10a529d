"""From named fields (a table's row, a JSON object, a pattern's groups) to a step, a time and numbers."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stepwatch.contract.limits import MAX_RANK, shown
from stepwatch.importers import cells
from stepwatch.importers.cells import words
from stepwatch.importers.log import BY_ROW, Log, NotALog, Unreadable, Values

# Each list is best first, and compared without case or punctuation.
STEP_NAMES = (
    *("global step", "trainer global step", "train global step", "step", "current steps", "current step"),
    *("steps", "train step", "training step", "optimizer step", "global steps", "num updates", "iteration"),
    *("iter", "iter num", "it", "itr", "iterations", "iters", "update", "global iter", "step num", "batch"),
    *("batch idx", "epoch", "epochs", "train epoch", "epoch num", "round", "unnamed 0", "index", "unnamed"),
)
_CLOCKS = (
    *("timestamp", "timestamp utc", "wall time", "walltime", "time", "datetime", "date time", "time stamp"),
    *("ts", "timestamp ms", "unix time", "time utc", "created at", "logged at", "asctime", "date"),
)
_RANKS = ("rank", "global rank")
_SPLITS = ("split", "phase", "mode", "stage", "subset", "set", "type", "event", "kind")
_TRAINING = frozenset({"train", "training", "trn", "tr", "fit", "train step", "step", ""})
_HELD_OUT = frozenset({"val", "valid", "validation", "validate", "eval", "evaluation", "test", "dev"})
_RUNS = ("run", "run name", "run id", "run uuid", "experiment", "fold", "seed", "trial", "model", "optimizer")
_RUNS_AS_TEXT = ("model name", "method", "variant", "config")
_METRIC_NAMES = ("metric", "metric name", "tag", "key", "variable", "name", "series", "measure")
_METRIC_VALUES = ("value", "metric value", "scalar", "simple value")
_PLANS = ("total steps", "max steps", "max iters", "total iters", "num training steps")
_MOST_STEPLESS = 200


@dataclass(frozen=True)
class _Roles:
    """What the fields of one layout are for."""

    steps: tuple[str, ...]
    clocks: tuple[str, ...]
    rank: str | None
    splits: tuple[str, ...]
    runs: tuple[str, ...]
    name: str | None
    value: str | None
    plan: str | None
    epoch: str | None


@functools.lru_cache(256)
def _roles(names: tuple[str, ...], step: str | None) -> _Roles:
    by_words = {words(name): name for name in reversed(names)}

    def present(wanted: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(by_words[each] for each in wanted if each in by_words)

    def best(wanted: tuple[str, ...]) -> str | None:
        return next(iter(present(wanted)), None)

    if {"metric", "attempt", "value"} <= by_words.keys():
        raise Unreadable(
            "It is stepwatch's own table of values, which lacks the run's settings. "
            "Import the file from `stepwatch export --format archive`."
        )
    value = best(_METRIC_VALUES)
    return _Roles(
        steps=present(STEP_NAMES) if step is None else (step,) if step in names else present((words(step),)),
        clocks=present(_CLOCKS),
        rank=best(_RANKS),
        splits=present(_SPLITS),
        runs=present(_RUNS + _RUNS_AS_TEXT),
        name=best(_METRIC_NAMES) if value else None,
        value=value,
        plan=best(_PLANS),
        epoch=best(("epoch",)),
    )


def is_header(names: list[str], step: str | None) -> bool:
    known = {*STEP_NAMES[:-1], *_METRIC_VALUES, words(step or "step")}
    return any(words(name) in known or ("loss" in name.lower() and len(name) < 200) for name in names)


class Records:
    def __init__(self, log: Log) -> None:
        self.decimal: str | None = "."
        self.value_name: str | None = None  # What a lone `value` column holds.
        self._log = log
        self._added = self._stepless = self._rows = 0
        self._previous: tuple[Any, Values, dict[str, str]] = None, {}, {}
        self._epochs: dict[tuple[str, int], tuple[float, int, int]] = {}  # Epoch, step, steps before it.
        self._runs: dict[str, str] = {}

    def choose_axis(self, sample: list[Mapping[str, Any]]) -> None:
        """From the first records, so that one that has only an epoch is not put among the steps."""
        log, wanted = self._log, self._log.options.step
        names = tuple({name: None for record in sample for name in record})
        steps = _roles(names, wanted).steps
        if "batch" in map(words, steps) and wanted is None:  # It may be the batch's size.
            steps = tuple(s for s in steps if words(s) != "batch" or len({str(r.get(s)) for r in sample}) > 1)
        filled = [name for name in steps if any(record.get(name) not in (None, "") for record in sample)]
        if filled or steps:
            log.axis = (filled or steps)[0]
        elif wanted not in (None, BY_ROW):
            raise Unreadable(f"It has no column {wanted!r} for --step; it has {_listed(names)}.")
        elif wanted is None and not any("loss" in name.lower() for name in names):
            raise NotALog(f"It has no step, epoch or loss among {_listed(names)}. Name the step with --step.")
        else:
            log.axis = BY_ROW
            log.notes.add("steps are the rows' numbers, from 1")

    def add(self, line: int, record: Mapping[str, Any], run: str = "") -> None:
        log = self._log
        roles = _roles(tuple(record), log.options.step)
        values, texts = self._sorted(line, record)
        time = self._time(line, roles, values, texts)
        if roles.plan:
            log.plan_steps(values.pop(roles.plan, None))
        if (step := self._step(line, record, roles, values)) is None:
            return
        rank = cells.whole(values.get(roles.rank or ""), MAX_RANK)
        if rank is not None:
            del values[roles.rank or ""]
        run = run or self._run(roles, values, texts)
        if roles.epoch and roles.epoch != log.axis and roles.epoch in values and self._trains(roles, texts):
            step = self._across_epochs(line, (run, rank or 0), values[roles.epoch], step)
        values = self._named(line, roles, values, texts)
        self._check_repeat(line, (run, rank, step), values, texts)
        for name, text in texts.items():
            log.not_numbers.setdefault(name, (line, text))
        log.track(run).add(step, values, time, rank or 0)
        self._added += 1

    def finish(self) -> None:
        if self._stepless > max(self._added, 1) * 2:
            raise Unreadable(f"Most of its rows have no {self._log.axis!r}. Name the step with --step.")

    def _sorted(self, line: int, record: Mapping[str, Any]) -> tuple[Values, dict[str, str]]:
        values: Values = {}
        texts: dict[str, str] = {}
        for name, cell in record.items():
            if isinstance(cell, str):
                if not cell:
                    continue
                try:
                    value = cells.number(cell, self.decimal or ("." if name == self._log.axis else None))
                except cells.Ambiguous:
                    raise Unreadable(
                        f"{shown(cell)} in {name!r} may be a decimal or thousands. Save it with decimal points.",
                        line,
                    ) from None
                if value is None and cell.strip().lower() not in cells.MISSING:
                    value = cells.duration(cell) if words(name) not in _CLOCKS[:-1] else None
                    if value is None:
                        texts[name] = cell.strip()
                if value is not None:
                    values[name] = value
            elif isinstance(cell, float) or (isinstance(cell, int) and cell.bit_length() < 1024):
                values[name] = float(cell)
            elif cell is not None:
                texts[name] = "a list" if isinstance(cell, list) else "a huge number"
        return values, texts

    def _time(self, line: int, roles: _Roles, values: Values, texts: dict[str, str]) -> float | None:
        if not roles.clocks:
            return None
        found = {name: texts.pop(name) for name in roles.clocks if name in texts}
        for name in roles.clocks:
            if name in values and (time := cells.unix_time(values[name])) is not None:
                del values[name]
                return time
            if name in found and (time := cells.clock_in(found[name])) is not None:
                return time
        if found and (time := cells.clock_in(" ".join(reversed(found.values())))) is None:
            self._log.notes.add(
                f"left the time unknown: {next(iter(found))!r} is not YYYY-MM-DD HH:MM:SS", line
            )
        return time if found else None

    def _step(self, line: int, record: Mapping[str, Any], roles: _Roles, values: Values) -> int | None:
        axis = self._log.axis or ""
        if axis == BY_ROW and axis not in record:
            if roles.name:
                raise Unreadable("It has a name and a value in each row, but no step.", line)
            self._rows += bool(values)
            return self._rows
        value = values.get(axis) if axis == roles.epoch else values.pop(axis, None)
        if (step := cells.whole(value)) is None and isinstance(text := record.get(axis), str) and "/" in text:
            done, _, total = text.partition("/")  # As in 10/500.
            if (step := cells.whole(cells.number(done))) is not None:
                self._log.plan_steps(cells.number(total))
        if step is not None:
            return step
        if value is not None and value >= 0:
            raise Unreadable(
                f"{axis!r} is {value:g}, which is no step. Name the step with --step, or count rows: --step row.",
                line,
            )
        if values or record.get(axis):
            self._stepless += 1
            self._log.notes.add(f"skipped a row with no whole number for {axis!r}", line)
            if self._stepless > _MOST_STEPLESS and not self._added:
                self.finish()
        return None

    def _run(self, roles: _Roles, values: Values, texts: dict[str, str]) -> str:
        """Rows that leave out a run's label belong to the run before them."""
        for name in roles.runs:
            if name in texts:
                self._runs[name] = texts.pop(name)
            elif words(name) in _RUNS and cells.whole(values.get(name)) is not None:
                self._runs[name] = f"{name} {values.pop(name):.0f}"
        return " ".join(self._runs.values())

    def _trains(self, roles: _Roles, texts: dict[str, str]) -> bool:
        return not any(words(texts.get(name, "")) in _HELD_OUT for name in roles.splits)

    def _across_epochs(self, line: int, key: tuple[str, int], epoch: float, step: int) -> int:
        """A count that starts again with each epoch is no restart."""
        last_epoch, last_step, before = self._epochs.get(key, (epoch, step, 0))
        if epoch > last_epoch and step < last_step:
            before += last_step + (step == 0)
            self._log.notes.add(f"{self._log.axis!r} starts again with each epoch: counted on instead", line)
        elif epoch < last_epoch and before:
            raise Unreadable(f"{self._log.axis!r} counts within epochs, and here the epoch goes back.", line)
        self._epochs[key] = epoch, step, before
        return before + step

    def _named(self, line: int, roles: _Roles, values: Values, texts: dict[str, str]) -> Values:
        name = texts.pop(roles.name, None) if roles.name else None
        if roles.value and (name := name or self.value_name):
            if roles.value in values:
                values[name] = values.pop(roles.value)
            elif roles.value in texts:
                texts[name] = texts.pop(roles.value)
        elif roles.value in values and texts.keys() - set(roles.splits):
            raise Unreadable(
                f"It has a column {roles.value!r}, but which of {_listed(tuple(texts))} names the metric is "
                "unclear. Call that column 'metric'.",
                line,
            )
        for column in roles.splits:
            split = words(texts.get(column, ""))
            if _HELD_OUT.intersection(split.split()) or (split and words(column) == "split"):
                del texts[column]
                if split not in _TRAINING:
                    return {
                        name if name == roles.epoch or split in words(name) else f"{split}_{name}": value
                        for name, value in values.items()
                    }
        return values

    def _check_repeat(self, line: int, place: Any, values: Values, texts: dict[str, str]) -> None:
        before, earlier, labels = self._previous
        self._previous = place, values, texts
        if place == before and texts != labels:
            differing = [name for name in texts if labels.get(name, texts[name]) != texts[name]]
            clashing = [n for n in values if "loss" in n.lower() and earlier.get(n, values[n]) != values[n]]
            if differing and clashing:
                raise Unreadable(
                    f"Step {place[-1]} has two values of {clashing[0]!r}, told apart only by {differing[0]!r}. "
                    "Call that column 'run', 'rank' or 'split', whichever it is.",
                    line,
                )


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(map(shown, names[:8])) + ", …" * (len(names) > 8)
