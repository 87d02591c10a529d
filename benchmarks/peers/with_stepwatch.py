import json
import os
import sys
from collections.abc import Callable
from typing import Any

from work import Work, fetch, main


def serve(folder: str, port: int) -> None:
    database = os.environ.get("STEPWATCH_DB") or f"{folder}/stepwatch.db"
    os.execv(
        sys.executable, [sys.executable, "-m", "stepwatch", "serve", "--db", database, "--port", str(port)]
    )


def write(folder: str, url: str, work: Work) -> Callable[[], None]:
    def check_readable() -> None:
        reply = json.loads(fetch(f"{url}/api/v1/runs/bench/series?metric={work.names[-1]}&points=1"))
        assert reply["series"][0]["count"] == work.steps

    if os.environ.get("READY_MADE"):
        bodies = list(work.bodies(10_000 // len(work.names)))

        def post_all() -> None:
            for body in bodies:
                fetch(f"{url}/api/v1/runs/bench/metrics", body)
            check_readable()

        return post_all

    import stepwatch

    os.environ |= {"STEPWATCH_URL": url, "STEPWATCH_RUN_ID": "bench", "STEPWATCH_SPOOL": f"{folder}/spool"}
    rows, run = work.rows(), stepwatch.init()

    def log_all() -> None:
        for step, _, row in rows:
            run.log(row, step=step)
        run.finish()
        check_readable()

    return log_all


def chart(url: str) -> Any:
    def read(reply: bytes) -> tuple[list[int], list[float]]:
        (series,) = json.loads(reply)["series"]
        return series["step"], series["max"]

    return lambda: fetch(f"{url}/api/v1/runs/bench/series?metric=loss&points=1000"), read


main(serve, write, chart)
