"""Samples a job's GPUs from inside it: each GPU once, by one rank of its node."""

import os
import socket
import sys
import threading
from collections.abc import Sequence

from stepwatch.client.notices import Notices
from stepwatch.client.session import Session
from stepwatch.sensors.devices import own_gpus, share_out, visible_entries, visible_gpus
from stepwatch.sensors.nvml import Driver, Gpu, NoDriver, Reading

_FIRST_SAMPLE_PATIENCE_SECONDS = 0.5

_notices = Notices()  # For the process, however many runs it makes.


def sample_for_job(session: Session) -> None:
    launch, entries = session.launch, visible_entries()
    ranks_here = len(launch.node_ranks) or launch.local_rank + 1
    # SLURM can give each task its own GPUs and hide the rest. Then no one rank can read them all.
    sees_only_its_own = entries is not None and len(entries) < max(ranks_here, 2)
    if entries != [] and (sees_only_its_own or launch.local_rank == 0):
        _JobSampler(session, sees_only_its_own).start()


class _JobSampler(threading.Thread):
    def __init__(self, session: Session, sees_only_its_own: bool) -> None:
        super().__init__(name="stepwatch-gpus", daemon=True)
        self._session = session
        self._sees_only_its_own = sees_only_its_own
        self._sampled = threading.Event()
        self._stopping = threading.Event()
        self._claims: dict[str, socket.socket] = {}
        session.on_close.append(self._close)

    def run(self) -> None:
        try:
            from stepwatch.sensors.sampler import DEFAULT_INTERVAL, Sampler

            driver = Driver()
            sampler = Sampler(driver, lambda present: self._choose(driver, present), self)
            while not self._stopping.is_set():
                sampler.sample()
                self._sampled.set()
                self._stopping.wait(DEFAULT_INTERVAL)
        except NoDriver as error:
            if self._session.launch.local_rank == 0:
                _notices.once("driver", f"No GPU readings: {error}.")
        except Exception as error:
            _notices.fault("Reading GPUs", error)
        finally:
            self._sampled.set()
            for claim in self._claims.values():
                claim.close()

    def readings(self, readings: list[Reading]) -> None:
        self._session.reporter.post("gpu", {"node": self._session.launch.node, "readings": readings})

    def event(self, kind: str, message: str, rank: int | None) -> None:
        self._session.event(kind, message, rank=rank)

    def _close(self) -> None:
        self._sampled.wait(_FIRST_SAMPLE_PATIENCE_SECONDS)
        self._stopping.set()

    def _choose(self, driver: Driver, present: Sequence[Gpu]) -> list[tuple[Gpu, int | None]]:
        launch = self._session.launch

        def in_use(gpus: Sequence[Gpu]) -> list[tuple[Gpu, int | None]]:
            return [(gpu, rank) for gpu, rank in own_gpus(driver, gpus, launch.rank) if rank is not None]

        visible = visible_gpus(driver, present)
        if visible is None:
            _notices.once(
                "order", "This node's GPUs differ. Set CUDA_DEVICE_ORDER=PCI_BUS_ID to match ranks."
            )
            return in_use(present)
        if self._sees_only_its_own:
            return [(gpu, launch.rank) for gpu in visible if self._claim(gpu)]
        ranks = launch.node_ranks or range(launch.rank, launch.world_size)
        if len(ranks) > 1:
            per_rank = self._session.sections.get("plan", {}).get("devices_per_rank") or 1
            return share_out(visible, ranks, max(1, int(per_rank)))
        if launch.world_size > 1:  # Other ranks may be on this node, unknown to us.
            return in_use(visible) or share_out(visible if "LOCAL_RANK" in os.environ else [], ranks, 1)
        if visible_entries() is None:
            return own_gpus(driver, visible, launch.rank)
        return [(gpu, launch.rank) for gpu in visible]

    def _claim(self, gpu: Gpu) -> bool:
        """Of ranks that share a GPU, the first reads it. The claim is a socket name, which dies with it."""
        name = f"\0stepwatch-{self._session.ticket.key}-{gpu.uuid or gpu.index}"
        if name in self._claims or sys.platform != "linux" or self._session.launch.world_size == 1:
            return True
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(name)
        except OSError:
            claim.close()
            return False
        self._claims[name] = claim
        return True
