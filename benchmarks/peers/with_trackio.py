import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from work import Work, fetch, main

os.environ["TRACKIO_DIR"] = sys.argv[2]


def serve(folder: str, port: int) -> None:
    import trackio

    trackio.show(host="127.0.0.1", server_port=port, share=False, open_browser=False, block_thread=True)


def write(folder: str, url: str, work: Work) -> Callable[[], None]:
    import trackio
    from trackio.sqlite_storage import SQLiteStorage

    rows = work.rows()
    trackio.init("bench", "bench", auto_log_gpu=False, auto_log_cpu=False, capture_console=False)

    def log_all() -> None:
        for step, _, row in rows:
            trackio.log(row, step=step)
        trackio.finish()
        while SQLiteStorage.get_log_count("bench", "bench") < work.steps:
            time.sleep(0.05)

    return log_all


def chart(url: str) -> Any:
    body = json.dumps({"project": "bench", "runs": [{"run": "bench"}], "scalar_only": True}).encode()

    def read(reply: bytes) -> tuple[list[int], list[float]]:
        logs = json.loads(reply)["data"][0]["logs"]
        return [row["step"] for row in logs], [row["loss"] for row in logs]

    return lambda: fetch(f"{url}/api/get_logs_batch", body), read


main(serve, write, chart)
