"""The server's own threads: compaction, assessment, alerts and memory. Processes share work by claims."""

import logging
import threading
import time
from collections.abc import Callable

from stepwatch.contract.errors import DatabaseAway
from stepwatch.server import heap
from stepwatch.server.alerts import Courier
from stepwatch.server.assessor import assess_if_due
from stepwatch.server.errors import log_trouble
from stepwatch.server.services import Services

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
REST_AFTER_FAULT_SECONDS = 10
REST_PER_ASSESSING_SECOND = 2  # So that many runs together take at most a third of a core.
STOP_SECONDS = 12


class Background:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._stopping = threading.Event()
        store = services.store
        jobs: dict[str, tuple[Callable[[], bool | None], threading.Event]] = {
            "compactor": (store.upkeep, store.upkeep_wanted),
            "assessor": (self._assess, threading.Event()),
            "heap": (self._trim_heap, threading.Event()),
        }
        if services.settings.webhook_url:
            jobs["alerts"] = Courier(store, services.settings.webhook_url).deliver_due, threading.Event()
        self._wakers = [wake for _, wake in jobs.values()]
        self._threads = [
            threading.Thread(target=self._repeat, args=job, name=f"stepwatch-{name}", daemon=True)
            for name, job in jobs.items()
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopping.set()
        for wake in self._wakers:
            wake.set()
        deadline = time.monotonic() + STOP_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _repeat(self, work: Callable[[], bool | None], wake: threading.Event) -> None:
        """`work` returns true to be called again at once."""
        while True:
            wake.clear()
            if self._stopping.is_set():
                return
            try:
                if not work():
                    wake.wait(POLL_SECONDS)
            except DatabaseAway as trouble:
                log_trouble(trouble)
                self._stopping.wait(POLL_SECONDS)
            except Exception:
                log.exception("%s failed, and will try again.", threading.current_thread().name)
                self._stopping.wait(REST_AFTER_FAULT_SECONDS)

    def _trim_heap(self) -> bool:
        if not self._stopping.wait(heap.TRIM_SECONDS):
            self._services.store.forget_unused()
            heap.trim()
        return True

    def _assess(self) -> None:
        for run_key, run_id in self._services.store.assessments.due():
            started = time.thread_time()
            assess_if_due(self._services, run_key, run_id)
            if self._stopping.wait(REST_PER_ASSESSING_SECOND * (time.thread_time() - started)):
                return
