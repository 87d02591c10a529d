"""What routes use: the store, and the limits on how much is done at once."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TypeVar

from starlette.requests import Request

from stepwatch.data.writes import Write
from stepwatch.server.bodies import Bodies
from stepwatch.server.lanes import Lane
from stepwatch.server.memo import Memo
from stepwatch.server.settings import Settings
from stepwatch.store import RunView, Store

T = TypeVar("T")


class Services:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings = settings
        self.store = store
        self.bodies = Bodies()
        self.memo = Memo()
        self.in_reader = Lane("reads", threads=8, most_waiting=200)
        self.in_editor = Lane("changes", threads=2, most_waiting=2048)
        self.exports = asyncio.Semaphore(4)  # Each holds a snapshot and a connection until it has been sent.

    async def write(self, run_id: str, writes: Sequence[Write]) -> None:
        await asyncio.wrap_future(self.store.write(run_id, writes))

    async def read(self, run_id: str, work: Callable[[RunView], T]) -> T:
        """`work` on a snapshot of the run, in a reader thread."""

        def on_snapshot() -> T:
            with self.store.read(run_id) as view:
                return work(view)

        return await self.in_reader(on_snapshot)


def services(request: Request) -> Services:
    return request.app.state.services
