import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from work import Work, fetch, main


def serve(folder: str, port: int) -> None:
    program = str(Path(sys.executable).with_name("tensorboard"))
    os.execv(
        program, [program, *f"--logdir {folder} --host 127.0.0.1 --port {port} --load_fast=true".split()]
    )


def write(folder: str, url: str, work: Work) -> Callable[[], None]:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    rows, writer = work.rows(), EventFileWriter(folder)

    def log_all() -> None:
        for step, ms, row in rows:  # One event a step is its best case.
            values = [Summary.Value(tag=name, simple_value=value) for name, value in row.items()]
            writer.add_event(Event(wall_time=ms / 1000, step=step, summary=Summary(value=values)))
        writer.close()

    return log_all


def chart(url: str) -> Any:
    form = urlencode({"requests": json.dumps([{"plugin": "scalars", "tag": "loss"}])}).encode()

    def read(reply: bytes) -> tuple[list[int], list[float]]:
        points = json.loads(reply)[0]["runToSeries"]["."]
        return [point["step"] for point in points], [point["value"] for point in points]

    return lambda: fetch(
        f"{url}/data/plugin/timeseries/timeSeries", form, "application/x-www-form-urlencoded"
    ), read


main(serve, write, chart)
