import argparse
from pathlib import Path
from urllib.parse import quote

from stepwatch.cli import CommandError
from stepwatch.cli.export import save
from stepwatch.cli.remote import add_url_argument, connect


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="ID")
    parser.add_argument("-o", "--output", metavar="FILE", help="default: ID.html")
    add_url_argument(parser)


def run(args: argparse.Namespace) -> int:
    target = Path(args.output or f"{args.run}.html")
    with connect(args, timeout=300) as connection:
        pieces = connection.download(f"/ui/runs/{quote(args.run, safe='')}/report")
        try:
            save(target, pieces)
        except OSError as error:
            raise CommandError(f"Cannot write {target}: {error.strerror}.") from None
    print(f"Wrote {target}")
    return 0
