"""`stepwatch agent`: this node's GPU readings, for a job that cannot be changed."""

import argparse
import math
import os
import signal
import time
from collections.abc import Sequence

from stepwatch.cli import CommandError
from stepwatch.cli.remote import add_url_argument
from stepwatch.client.http import BadSetting, Connection
from stepwatch.client.launch import Launch
from stepwatch.client.notices import Notices
from stepwatch.client.reporter import Reporter
from stepwatch.client.spool import Spool, spool_root
from stepwatch.client.tickets import Seat, make_ticket
from stepwatch.contract.errors import Invalid
from stepwatch.sensors.devices import visible_entries, visible_gpus
from stepwatch.sensors.nvml import Driver, Gpu, NoDriver, Reading
from stepwatch.sensors.sampler import DEFAULT_INTERVAL, Choice, Sampler


def add_arguments(parser: argparse.ArgumentParser) -> None:
    run_id = os.environ.get("STEPWATCH_RUN_ID") or None
    parser.add_argument("--run", metavar="ID", default=run_id, required=not run_id, help="the run to add to")
    parser.add_argument(
        "--first-rank",
        type=int,
        metavar="RANK",
        help="the rank on the first visible GPU; the others follow in order (default: no ranks)",
    )
    parser.add_argument(
        "--interval", type=float, default=DEFAULT_INTERVAL, metavar="SECONDS", help="default: %(default)s"
    )
    add_url_argument(parser)


def run(args: argparse.Namespace) -> int:
    if not 0.1 <= args.interval < math.inf:
        raise CommandError("--interval must be at least 0.1 seconds.")
    try:
        Connection(args.url)
        launch = Launch.detect(rank=args.first_rank or 0, env={})
        ticket, _ = make_ticket(launch, args.run, env={})
        driver = Driver()
    except (Invalid, BadSetting) as error:
        raise CommandError(str(error)) from None
    except NoDriver as error:
        raise CommandError(f"No GPU readings: {error}.") from None

    # The agent is no rank: it opens no attempt, and its heartbeat would hide a job that has died.
    spool = Spool.new(spool_root(), ticket)
    spool.seat = Seat(args.run, 0)
    reporter = Reporter(args.url, spool, {"rank": None, "node": launch.node}, Notices(), None, lambda: None)

    def choose(present: Sequence[Gpu]) -> Choice:
        visible = visible_gpus(driver, present)
        if visible is None and visible_entries() is None and args.first_rank is None:
            visible = list(present)
        if visible is None:
            raise CommandError("This node's GPUs differ. Set CUDA_DEVICE_ORDER=PCI_BUS_ID, also for the job.")
        if not visible:
            raise CommandError("No GPU is visible. Check CUDA_VISIBLE_DEVICES.")
        first = args.first_rank
        return [(gpu, None if first is None else first + place) for place, gpu in enumerate(visible)]

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sampler = Sampler(driver, choose, _Sink(reporter, launch.node))
    reporter.start()
    try:
        sampler.sample()
        print(f"Reporting this node's GPUs to run {args.run}. Stop with Ctrl-C.", flush=True)
        while True:
            time.sleep(args.interval)
            sampler.sample()
    except KeyboardInterrupt:
        pass
    finally:
        reporter.close()
    return 0


class _Sink:
    def __init__(self, reporter: Reporter, node: str) -> None:
        self._reporter = reporter
        self._node = node

    def readings(self, readings: list[Reading]) -> None:
        self._reporter.post("gpu", {"node": self._node, "readings": readings})

    def event(self, kind: str, message: str, rank: int | None) -> None:
        event = {"kind": kind, "time": time.time(), "message": message, "rank": rank, "node": self._node}
        self._reporter.post("events", event)
