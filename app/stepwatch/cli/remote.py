"""What the commands that talk to a server share."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from stepwatch.cli import CommandError
from stepwatch.client.http import Connection, HttpError, Refused, Unreachable
from stepwatch.contract.limits import DEFAULT_URL


def add_url_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help=f"the server (default: STEPWATCH_URL, else {DEFAULT_URL})")


@contextmanager
def connect(args: argparse.Namespace, timeout: float = 30.0) -> Iterator[Connection]:
    """A connection to `--url`. A failed call that leaves the block ends the command with one line."""
    try:
        with Connection(args.url, timeout=timeout) as connection:
            yield connection
    except HttpError as error:
        raise CommandError(f"{error}{_advice(error)}") from None


def _advice(error: HttpError) -> str:
    if isinstance(error, Unreachable):
        return " Start a server with `stepwatch serve`, or name one with --url."
    if isinstance(error, Refused) and error.status == 401:
        return ". Set STEPWATCH_TOKEN."
    return ""
