"""Writes to a Store as the routes do."""

import time

from stepwatch.intake.batches import parse_metrics


def write(store, run_id, body):
    store.write(run_id, parse_metrics(body, time.time())).result()


def write_columns(store, run_id, rank=0, attempt=0, **columns):
    write(
        store, run_id, {"rank": rank, "attempt": attempt, "columns": {k: list(v) for k, v in columns.items()}}
    )
