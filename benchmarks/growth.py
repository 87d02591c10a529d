"""How costs grow with ten times the data, and what an idle server uses: python -m benchmarks.growth"""

import argparse
import itertools
import time

import numpy as np
import psutil

from benchmarks import harness
from benchmarks.peers.work import Work
from tests.support import wait_until
from tests.support.server import RunHandle, Server

MILLION = 1_000_000
READS = {"Chart": "series?metric=loss", "Analytics": "analytics", "Findings": "findings"}
IDLE_SECONDS = 30


def ingest(server: Server, run: RunHandle, bodies: list[bytes]) -> float:
    """Values a second, until the compactor has caught up."""
    started = time.perf_counter()
    for body in bodies:
        while (reply := server.http.post(f"{run.path}/metrics", content=body)).status_code == 429:
            time.sleep(0.05)
        reply.raise_for_status()
    harness.wait_for_compactor(server.db)
    return len(bodies) * 10_000 / (time.perf_counter() - started)


def long_runs(engine: str) -> list[list[object]]:
    """Each size is a run of its own. Writes and reads of the two alternate, to share any noise."""
    with harness.new_server(engine) as server:
        short, long = (list(Work(size, 1).bodies(10_000)) for size in (MILLION, 10 * MILLION))
        long_run, rates = server.run(plan={"total_steps": 20 * MILLION}), []
        ingest(server, long_run, long[:700])
        for start in (700, 800, 900):
            short_run = server.run(plan={"total_steps": 2 * MILLION})
            rates.append(
                [ingest(server, short_run, short), ingest(server, long_run, long[start : start + 100])]
            )
        first, last = np.median(rates, axis=0)
        rows: list[list[object]] = [["Values/s", f"{first:,.0f}", f"{last:,.0f}", f"{last / first:.2f}"]]
        runs = {
            size: (run, itertools.count(size), run.get()["attempts"][0]["last_time"])
            for size, run in ((MILLION, short_run), (10 * MILLION, long_run))
        }
        for label, route in READS.items():
            timings: dict[int, list[float]] = {size: [] for size in runs}
            for _, (size, (run, steps, end)) in itertools.product(range(15), runs.items()):
                step = next(steps)
                run.log([{"step": step, "time": end + (step - size + 1) / 4, "loss": 2.0}])
                timings[size].append(
                    harness.median_ms(
                        lambda run=run, route=route: server.http.get(
                            f"{run.path}/{route}"
                        ).raise_for_status(),
                        1,
                    )
                )
            small, large = (sorted(own)[len(own) // 2] for own in timings.values())
            rows.append(
                [f"{label} just after a write, ms", f"{small:.1f}", f"{large:.1f}", f"{large / small:.2f}"]
            )
        return rows


def many_runs(engine: str) -> list[list[object]]:
    with harness.new_server(engine) as server:
        (body,), timings, total = Work(200, 10).bodies(200), [], 0
        for count in (100, 1000):
            for _ in range(count - total):
                run = server.run(plan={"total_steps": 200})
                server.http.post(f"{run.path}/metrics", content=body).raise_for_status()
                run.post("finish", {})
            total = count
            harness.wait_for_compactor(server.db, 0)
            wait_until(lambda: time.sleep(1) or _all_summarised(server), 600)
            timings.append(harness.median_ms(lambda: server.http.get("/api/v1/runs").raise_for_status(), 31))
        time.sleep(5)
        process = [psutil.Process(server.process.pid)]
        before = harness.cpu_seconds(process)
        time.sleep(IDLE_SECONDS)
        idle = (harness.cpu_seconds(process) - before) / IDLE_SECONDS
        return [
            [
                "List of 100 and 1,000 runs, ms",
                *(f"{ms:.1f}" for ms in timings),
                f"{timings[1] / timings[0]:.2f}",
            ],
            ["Idle with 1,000 runs, share of a core", "", f"{idle:.2%}", ""],
        ]


def _all_summarised(server: Server) -> bool:
    runs = server.http.get("/api/v1/runs?limit=1000").json()["runs"]
    return all(run["summary"] and run["summary"]["status"] == "finished" for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    harness.add_engine_argument(parser)
    engine = parser.parse_args().engine
    harness.print_table([engine, "Small", "Ten times", "Ratio"], long_runs(engine) + many_runs(engine))


if __name__ == "__main__":
    main()
