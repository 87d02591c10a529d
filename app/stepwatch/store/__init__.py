"""Storage: the only package that holds SQL. `Store` is its front."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any, Self

import sqlalchemy as sa

from stepwatch.contract.limits import check_run_id
from stepwatch.data.writes import Write
from stepwatch.store import runs, schema, space
from stepwatch.store.assessments import Assessments
from stepwatch.store.cache import Cache
from stepwatch.store.catalog import Catalog
from stepwatch.store.compactor import FLUSH_BYTES, Compactor
from stepwatch.store.database import CannotOpen, Database, Job
from stepwatch.store.documents import Documents
from stepwatch.store.migrate import upgrade
from stepwatch.store.view import RunView
from stepwatch.store.writer import Writer

__all__ = ["CannotOpen", "Job", "RunView", "Store"]

SHRINK_AFTER_QUIET_SECONDS = 2
LAUNCH_LIFETIME_SECONDS = 7 * 86_400


class Store:
    def __init__(self, location: str) -> None:
        """Opens a file path or a postgresql:// URL, and migrates it. Raises CannotOpen."""
        self.database = Database(location)
        try:
            upgrade(self.database)
        except BaseException:
            self.database.close()
            raise
        self.catalog = Catalog(self.database)
        self.assessments = Assessments(self.database)
        self.launches = self.documents("launch", LAUNCH_LIFETIME_SECONDS)
        self.upkeep_wanted = threading.Event()
        self._compactor = Compactor(self.database)
        self._cache = Cache()
        self._changed_at: float | None = time.monotonic()
        self._shrinking = False
        self._writer = Writer(self.database, self._committed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._writer.close()
        self.database.close()

    def write(self, run_id: str, writes: Sequence[Write]) -> Future[None]:
        """Resolves once all of the writes are durable, or fails with none of them stored."""
        return self._writer.submit(check_run_id(run_id), writes)

    def put_run(self, run_id: str, merge: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        runs.put_run(self.database, check_run_id(run_id), merge)

    def delete_run(self, run_id: str) -> None:
        runs.delete_run(self.database, check_run_id(run_id))
        self.upkeep_wanted.set()

    @contextmanager
    def read(self, run_id: str) -> Iterator[RunView]:
        """A snapshot of the run, valid inside the block. Do not write from inside it."""
        check_run_id(run_id)
        with (
            self.database.reading() as connection,
            closing(RunView(connection, run_id, time.time(), self._cache)) as view,
        ):
            yield view

    def documents(self, kind: str, lifetime: float | None = None) -> Documents:
        return Documents(self.database, kind, lifetime)

    def claim(self, job: Job, key: int = 0) -> AbstractContextManager[bool]:
        return self.database.claim(job, key)

    def forget_unused(self) -> None:
        """Drops what the cache has not been asked for lately."""
        self._cache.drop_idle()

    def check_health(self) -> None:
        with self.database.reading() as connection:
            connection.execute(sa.select(schema.runs.c.key).limit(1))

    def upkeep(self, everything: bool = False) -> bool:
        """One pass of compacting, purging and shrinking what is due. Whether to call again at once."""
        compacted, purged = self._compactor.run_once(everything), space.purge_deleted(self.database)
        if compacted or purged:
            self._changed_at = time.monotonic()
        changed_at = self._changed_at
        quiet = changed_at is not None and (
            everything or time.monotonic() - changed_at > SHRINK_AFTER_QUIET_SECONDS
        )
        # While runs are written, the inbox uses its free pages again. A deleted run's go back in any case.
        self._shrinking = (self._shrinking or purged or quiet) and space.free_pages(self.database)
        if compacted or purged or self._shrinking:
            return True
        if quiet and space.empty_log(self.database) and self._changed_at == changed_at:
            self._changed_at = None
        return False

    def compact(self) -> None:
        """Turns every inbox into tiles now."""
        while self.upkeep(everything=True):
            pass

    def _committed(self, inbox_bytes: int) -> None:
        self._changed_at = time.monotonic()
        if inbox_bytes >= FLUSH_BYTES:
            self.upkeep_wanted.set()
