"""`stepwatch sync`: uploads what offline or dead jobs left in their spool."""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from stepwatch.cli import CommandError
from stepwatch.cli.remote import add_url_argument, connect
from stepwatch.client.batches import Record
from stepwatch.client.courier import WINDOW_BYTES, WINDOW_RECORDS, Courier, join
from stepwatch.client.http import Connection, Refused
from stepwatch.client.spool import Spool, UnreadableSpool, spool_folders, spool_root

T = TypeVar("T")

_BUSY_PATIENCE_SECONDS = 120.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spool", nargs="?", type=Path, help="default: STEPWATCH_SPOOL, else ./.stepwatch")
    add_url_argument(parser)


def run(args: argparse.Namespace) -> int:
    if args.spool is not None and not args.spool.is_dir():
        raise CommandError(f"{args.spool} is not a folder.")
    root = args.spool or spool_root()
    spools, problems = [], 0
    for folder in spool_folders(root):
        try:
            spools.append(Spool.open(folder))
        except (UnreadableSpool, OSError) as error:
            problems += _problem(f"Left {folder} as it is: {error}.")

    sent: Counter[str] = Counter()
    with connect(args) as connection:
        # In the order they ran, so that attempts are numbered in that order.
        for spool in sorted((spool for spool in spools if spool is not None), key=lambda s: s.ticket.time):
            try:
                problems += _upload(connection, spool, sent)
            except OSError as error:
                problems += _problem(f"Left {spool.folder} as it is: {error.strerror}.")
        for run_id, values in sent.items():
            print(f"Sent {values:,} values to {connection.url}/runs/{run_id}")
    if not any(spools) and not sent and not problems:
        print(f"Nothing to send in {root}.")
    return 1 if problems else 0


def _upload(connection: Connection, spool: Spool, sent: Counter[str]) -> int:
    """Returns the number of problems."""
    if not spool.claim():
        print(f"Skipped {spool.folder}: its job is still running.")
        return 0
    refusals: list[Refused] = []

    def refused(record: Record, refusal: Refused) -> None:
        refusals.append(refusal)

    try:
        spool.rescan()
        if spool.seat is None:
            spool.remember(_patiently(partial(join, connection, spool.ticket)))
        assert spool.seat is not None
        courier, damaged = Courier(connection, spool.seat, refused), 0
        while spool:
            window = spool.read(WINDOW_BYTES, WINDOW_RECORDS)
            _patiently(partial(courier.deliver, list(window.records)))
            spool.advance(window)
            damaged += window.damaged
    finally:
        spool.release()
    sent[spool.seat.run] += courier.sent_values
    if damaged:
        print(f"Skipped {damaged} torn or damaged record{'s' * (damaged > 1)} of rank {spool.ticket.rank}.")
    return _problem(f"The server refused {len(refusals)} of the records: {refusals[0]}") if refusals else 0


def _patiently(call: Callable[[], T]) -> T:
    deadline = time.monotonic() + _BUSY_PATIENCE_SECONDS
    while True:
        try:
            return call()
        except Refused as refusal:
            wait = max(refusal.retry_after or 1.0, 0.1)
            if refusal.status not in (429, 503) or time.monotonic() + wait > deadline:
                raise
            time.sleep(wait)


def _problem(message: str) -> int:
    print(f"stepwatch: {message}", file=sys.stderr)
    return 1
