import os
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import numpy as np
from work import Work, fetch, main


def serve(folder: str, port: int) -> None:
    program = str(Path(sys.executable).with_name("aim"))
    os.execv(
        program, [program, *f"up --repo {folder} --host 127.0.0.1 --port {port} --workers 1 --yes".split()]
    )


def write(folder: str, url: str, work: Work) -> Callable[[], None]:
    from aim import Repo, Run

    rows = work.rows()
    run = Run(
        repo=Repo.from_path(folder, init=True), system_tracking_interval=None, capture_terminal_logs=False
    )

    def log_all() -> None:
        for step, _, row in rows:
            run.track(row, step=step)
        run.close()

    return log_all


def _fields(stream: bytes) -> Iterator[bytes]:
    offset = 0
    while offset < len(stream):
        (length,) = struct.unpack_from("I", stream, offset)
        yield stream[offset + 4 : (offset := offset + 4 + length)]


def chart(url: str) -> Any:
    from aim.storage.treeutils import decode_tree

    query = urlencode({"q": 'metric.name == "loss"', "p": 1000, "report_progress": "false"})

    def read(reply: bytes) -> tuple[list[int], list[float]]:
        fields = list(_fields(reply))
        (run,) = (decode_tree(iter(zip(fields[::2], fields[1::2], strict=True))) if fields else {}).values()
        steps, values = (
            np.frombuffer(run["traces"][0][name]["blob"]).tolist() for name in ("iters", "values")
        )
        return steps, values

    return lambda: fetch(f"{url}/api/runs/search/metric/?{query}"), read


main(serve, write, chart)
