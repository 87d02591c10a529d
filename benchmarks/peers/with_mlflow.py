import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from work import Work, fetch, main

BATCH = 1000  # The most that log_batch takes.


def serve(folder: str, port: int) -> None:
    os.environ |= {"MLFLOW_MODEL_CATALOG_URI": "", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    program = str(Path(sys.executable).with_name("mlflow"))
    options = f"--backend-store-uri sqlite:///{folder}/mlflow.db --host 127.0.0.1 --port {port} --workers 1"
    os.execv(program, [program, "server", *options.split()])


def write(folder: str, url: str, work: Work) -> Callable[[], None]:
    from mlflow import MlflowClient
    from mlflow.entities import Metric

    client = MlflowClient(url)
    run_id = client.create_run("0").info.run_id
    metrics = [Metric(name, value, ms, step) for step, ms, row in work.rows() for name, value in row.items()]

    def log_all() -> None:
        for start in range(0, len(metrics), BATCH):
            client.log_batch(run_id, metrics=metrics[start : start + BATCH])

    return log_all


def chart(url: str) -> Any:
    runs = json.loads(fetch(f"{url}/api/2.0/mlflow/runs/search", b'{"experiment_ids": ["0"]}'))["runs"]
    query = f"run_ids={runs[0]['info']['run_id']}&metric_key=loss&max_results=1000"

    def read(reply: bytes) -> tuple[list[int], list[float]]:
        metrics = json.loads(reply)["metrics"]
        return [int(metric["step"]) for metric in metrics], [metric["value"] for metric in metrics]

    return lambda: fetch(f"{url}/ajax-api/2.0/mlflow/metrics/get-history-bulk-interval?{query}"), read


main(serve, write, chart)
