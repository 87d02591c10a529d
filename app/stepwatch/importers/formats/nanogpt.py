"""nanoGPT: `iter 10: loss 3.18, time 35.78ms, mfu 10.41%`, between `step 250: train loss 1.96, val loss 2.07`."""

import re

from stepwatch.importers.cells import NUMBER, clock_in
from stepwatch.importers.formats.console import STEP, Dialect, pairs
from stepwatch.importers.lines import Line
from stepwatch.importers.log import Log

_FIELD = re.compile(rf"(?:^|,) *([A-Za-z][\w /]{{0,40}}?):? +({NUMBER})(?=ms|%|,|\s|$)")
_TIME = re.compile(rf"time:? ({NUMBER}) ?(ms|s)\b")
_EVALUATION = re.compile(rf"\bstep ({STEP}): (?=train loss)")
_TOKENS = re.compile(r"tokens per iteration will be: (\d[\d,]{0,18})")
_PLAN = re.compile(rf"(?:^|Overriding: )max_iters ?= ?({STEP})\s*(?:#|$)")
_NO_MFU_YET = -100


class NanoGpt(Dialect):
    NAME = "nanoGPT log"
    STEP_LINE = re.compile(rf"\biter ({STEP})(?: step {STEP})?: (?=loss {NUMBER},.{{0,80}} time)")

    def __init__(self, log: Log) -> None:
        super().__init__(log)
        log.loss = "loss"
        self._tokens = 0.0
        self._evaluated: int | None = None
        self._last_step = 0
        self._usual: float | None = None

    def step_line(self, line: Line, found: re.Match[str]) -> None:
        step, values = int(found[1]), pairs(_FIELD, line.text[found.end() :])
        if values.get("mfu") == _NO_MFU_YET:
            del values["mfu"]
        if timed := _TIME.search(line.text, found.end()):
            seconds = float(timed[1]) / (1000 if timed[2] == "ms" else 1)
            steps = step - self._last_step
            if step != self._evaluated:
                self._usual = seconds
            elif self._usual is not None and steps > 1:
                # The line stands for every step since the last, and only one of those held the evaluation.
                seconds = (seconds + self._usual * (steps - 1)) / steps
            values["step_time"] = seconds
        if self._tokens:
            values["tokens"] = self._tokens
        self._last_step = step
        self.log.track().add(step, values, clock_in(line.text[: found.start()]))

    def other_line(self, line: Line) -> None:
        if found := _EVALUATION.search(line.text):
            self._evaluated = int(found[1])
            values = pairs(_FIELD, line.text[found.end() :])
            self.log.track().add(self._evaluated, values, clock_in(line.text[: found.start()]))
        elif found := _TOKENS.search(line.text):
            self._tokens = float(found[1].replace(",", ""))
            self.log.track().launch()
        elif found := _PLAN.search(line.text):
            self.log.plan_steps(int(found[1]))
