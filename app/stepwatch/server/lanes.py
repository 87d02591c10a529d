"""Bounds on the blocking work that requests can queue."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from stepwatch.contract.errors import Busy

T = TypeVar("T")


class Lane:
    """A few threads with a bounded queue. Apart from the framework's, so /healthz and pages keep room."""

    def __init__(self, name: str, threads: int, most_waiting: int) -> None:
        self._name, self._room = name, most_waiting
        self._threads = ThreadPoolExecutor(threads, f"stepwatch-{name}")

    async def __call__(self, work: Callable[[], T]) -> T:
        if not self._room:
            raise Busy(f"Too many {self._name} are waiting. Try again shortly.")
        self._room -= 1
        try:
            return await asyncio.wrap_future(self._threads.submit(work))
        finally:
            self._room += 1
