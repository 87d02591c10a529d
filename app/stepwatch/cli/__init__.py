"""The `stepwatch` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

# Name: (module, help). Modules load only when chosen, so `sync` and `agent` need no server libraries.
COMMANDS = {
    "serve": ("serve", "run the server and its dashboard"),
    "demo": ("demo", "train a small model on four workers, reporting live"),
    "status": ("status", "print a run's verdict and headline figures"),
    "import": ("import_logs", "read logs that already exist"),
    "export": ("export", "write a run as CSV, JSON Lines, Parquet or an archive"),
    "report": ("report", "write a run as one self-contained HTML file"),
    "agent": ("agent", "report this node's GPU readings to a run"),
    "sync": ("sync", "upload what an offline or dead job left in its spool"),
    "backup": ("backup", "copy a live SQLite database"),
}


class CommandError(Exception):
    """Ends the command with this one line and a non-zero exit code."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="stepwatch", description="A live dashboard for training jobs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if arguments[:1] == [name]:
            module = importlib.import_module(f"stepwatch.cli.{module_name}")
            module.add_arguments(command)
            command.set_defaults(handler=module.run)
    args = parser.parse_args(arguments)
    try:
        return args.handler(args)
    except CommandError as error:
        print(f"stepwatch: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
