"""Writes to a Store as the routes do."""

import time

import sqlalchemy as sa

from stepwatch.intake.batches import parse_metrics


def write(store, run_id, body):
    store.write(run_id, parse_metrics(body, time.time())).result()


def write_columns(store, run_id, rank=0, attempt=0, **columns):
    write(
        store, run_id, {"rank": rank, "attempt": attempt, "columns": {k: list(v) for k, v in columns.items()}}
    )


def flip_a_bit(store, table, column):
    """In the oldest row."""
    with store.database.writing() as connection:
        row_id, blob = connection.execute(sa.select(table.c.id, table.c[column]).order_by(table.c.id)).first()
        flipped = bytearray(blob)
        flipped[len(blob) // 2] ^= 1
        connection.execute(table.update().where(table.c.id == row_id).values({column: bytes(flipped)}))
