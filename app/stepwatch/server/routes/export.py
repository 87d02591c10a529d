"""A whole run as a file."""

import asyncio
from collections.abc import AsyncIterator, Generator
from contextlib import closing
from typing import Literal

from fastapi import APIRouter, Request, Response
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from stepwatch.contract.errors import Busy
from stepwatch.contract.exports import SUFFIXES
from stepwatch.exporters import FORMATS
from stepwatch.server.parameters import RunId
from stepwatch.server.services import Services, services

router = APIRouter(prefix="/api/v1/runs/{run_id}", tags=["reading"])


class _Export(StreamingResponse):
    """Holds one snapshot from the first byte to the last, and lets go of it however the reply ends."""

    def __init__(self, shared: Services, run_id: str, format_name: str) -> None:
        self._shared, self._pieces = shared, self._written(shared, run_id, format_name)
        self._next: asyncio.Task[bytes | None] | None = None
        headers = {"Content-Disposition": f'attachment; filename="{run_id}{SUFFIXES[format_name]}"'}
        super().__init__(self._sent(), headers=headers, media_type=FORMATS[format_name].media_type)

    @staticmethod
    def _written(shared: Services, run_id: str, format_name: str) -> Generator[bytes, None, None]:
        with shared.store.read(run_id) as view:
            yield from FORMATS[format_name].write(view)

    async def _piece(self) -> bytes | None:
        self._next = asyncio.ensure_future(asyncio.to_thread(next, self._pieces, None))
        return await asyncio.shield(self._next)

    async def _sent(self) -> AsyncIterator[bytes]:
        while (piece := await self._piece()) is not None:
            yield piece

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._shared.exports:
            with closing(self._pieces):
                try:
                    await super().__call__(scope, receive, send)
                finally:
                    if self._next:  # A generator cannot be closed while its thread is in it.
                        await asyncio.wait([self._next])


@router.get(
    "/export",
    response_class=Response,
    responses={200: {"content": {kind.media_type.partition(";")[0]: {} for kind in FORMATS.values()}}},
)
async def export(
    request: Request, run_id: RunId, format: Literal["csv", "jsonl", "parquet", "archive"] = "csv"
) -> Response:
    """Every value, streamed. An archive holds the settings and events too, and imports again without loss."""
    await services(request).read(run_id, lambda view: None)  # While a 404 can still be the status.
    if services(request).exports.locked():
        raise Busy("Too many exports are under way. Try again shortly.")
    return _Export(services(request), run_id, format)
