"""The work that every tracker is given, and the commands that drive one in its own environment."""

import json
import statistics
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

SPIKES = 20
SPIKE_ABOVE = 20.0
CHART_REQUESTS = 7
LOAD_SECONDS = 300

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Work:
    """Noisy float32 metrics with millisecond times, and one-step spikes in the loss."""

    def __init__(self, steps: int, metrics: int, seed: int = 0) -> None:
        rng = np.random.default_rng(seed)
        self.steps = steps
        self.names = ["loss", *(f"metric_{i}" for i in range(1, metrics))]
        trend = 2 + 4 * np.exp(-np.arange(steps) / (steps / 5))
        values = trend * rng.uniform(0.5, 1.5, (metrics, 1)) * rng.normal(1, 0.05, (metrics, steps))
        stretch = steps // SPIKES  # One spike in each, away from its ends, so that no two share a bucket.
        values[0, np.arange(SPIKES) * stretch + rng.integers(stretch // 10, stretch * 9 // 10, SPIKES)] = 50
        self.values = values.astype(np.float32).astype(np.float64)
        milliseconds = np.cumsum(rng.integers(230, 270, steps))
        self.times_ms = 1_700_000_000_000 + milliseconds

    def rows(self) -> list[tuple[int, int, dict[str, float]]]:
        """Step, time in milliseconds, and the step's metrics."""
        columns = zip(self.times_ms.tolist(), self.values.T.tolist(), strict=True)
        return [(step, ms, dict(zip(self.names, row, strict=True))) for step, (ms, row) in enumerate(columns)]

    def bodies(self, steps_each: int, first_step: int = 0) -> Iterator[bytes]:
        """As stepwatch's column batches."""
        for start in range(0, self.steps, steps_each):
            part = slice(start, start + steps_each)
            steps = np.arange(start, min(self.steps, part.stop))
            columns = {
                "step": (steps + first_step).tolist(),
                "time": (self.times_ms[part] + 250 * first_step).tolist(),
            }
            yield json.dumps(
                {"columns": columns | dict(zip(self.names, self.values[:, part].tolist(), strict=True))}
            ).encode()


def fetch(url: str, data: bytes | None = None, content_type: str = "application/json") -> bytes:
    with _OPENER.open(
        urllib.request.Request(url, data, {"Content-Type": content_type}), timeout=300
    ) as reply:
        return reply.read()


# Makes its preparations, then returns the function that logs everything and returns once it is readable.
Writer = Callable[[str, str, Work], Callable[[], None]]
# Returns the function that makes the request, and the one that gives the (steps, highest values) in a reply.
Charter = Callable[[str], tuple[Callable[[], bytes], Callable[[bytes], tuple[list[int], list[float]]]]]


def main(serve: Callable[[str, int], None], write: Writer, chart: Charter) -> None:
    command, folder, port, steps, metrics = sys.argv[1:]
    url = f"http://127.0.0.1:{port}"
    if command == "serve":
        serve(folder, int(port))
    elif command == "write":
        log_all = write(folder, url, Work(int(steps), int(metrics)))
        started, cpu = time.perf_counter(), time.process_time()
        log_all()
        print("\n" + json.dumps({"seconds": time.perf_counter() - started, "cpu": time.process_time() - cpu}))
    else:
        print("\n" + json.dumps(_time_chart(chart, url, int(steps))))


def _time_chart(chart: Charter, url: str, steps: int) -> dict[str, Any]:
    deadline = time.monotonic() + LOAD_SECONDS
    while True:
        try:
            request, read = chart(url)
            shown, values = read(request())
            if max(shown) >= steps * 0.99:
                break
        except (OSError, LookupError, ValueError):
            if time.monotonic() > deadline:
                raise
        if time.monotonic() > deadline:
            raise TimeoutError("the chart never reached the last step")
        time.sleep(0.05)
    loaded_at, timings = time.time(), []
    for _ in range(CHART_REQUESTS):
        started = time.perf_counter()
        reply = request()
        timings.append(time.perf_counter() - started)
    shown, values = read(reply)
    spikes = sum(value > SPIKE_ABOVE for value in values)
    return {
        "loaded_at": loaded_at,
        "chart_ms": statistics.median(timings) * 1000,
        "points": len(shown),
        "spikes": spikes,
    }
