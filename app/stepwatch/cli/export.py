import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

from stepwatch.cli import CommandError
from stepwatch.cli.remote import add_url_argument, connect
from stepwatch.client.http import run_path
from stepwatch.contract.exports import SUFFIXES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="ID")
    parser.add_argument("--format", choices=list(SUFFIXES), help="default: by the output's name, else csv")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="- is standard output (default: ID and the format's suffix)"
    )
    add_url_argument(parser)


def run(args: argparse.Namespace) -> int:
    by_name = (name for name, suffix in SUFFIXES.items() if (args.output or "").endswith(suffix))
    format_name = args.format or next(by_name, "csv")
    with connect(args, timeout=300) as connection:
        pieces = connection.download(run_path(args.run, "/export"), {"format": format_name})
        target = Path(args.output or args.run + SUFFIXES[format_name])
        try:
            if args.output == "-":
                sys.stdout.buffer.writelines(pieces)
            else:
                save(target, pieces)
                print(f"Wrote {target}")
        except BrokenPipeError:  # As under `| head`.
            sys.stderr.close()
        except OSError as error:
            raise CommandError(f"Cannot write {target}: {error.strerror}.") from None
    return 0


def save(target: Path, pieces: Iterable[bytes]) -> None:
    """The file appears only when it is whole."""
    if target.exists() and not target.is_file():  # A pipe or a device must not be replaced.
        with target.open("wb") as stream:
            return stream.writelines(pieces)
    partial = target.with_name(f"{target.name}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines(pieces)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    return None
