"""Every failure as `{"detail": "one sentence"}`, but for a page when a browser loses its way."""

import logging
import time

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from stepwatch.contract.errors import Busy, DatabaseAway, Refusal
from stepwatch.server.rendering import page
from stepwatch.server.replies import error_reply

log = logging.getLogger(__name__)

REPEAT_AFTER_SECONDS = 60
_logged_at: dict[str, float] = {}


def log_trouble(trouble: Exception) -> None:
    """One line for an outage or an overload, however many requests meet it."""
    kind = type(trouble).__name__
    if time.monotonic() - _logged_at.get(kind, -REPEAT_AFTER_SECONDS) >= REPEAT_AFTER_SECONDS:
        _logged_at[kind] = time.monotonic()
        log.warning("%s", trouble)


def refusal_reply(refusal: Refusal) -> Response:
    if isinstance(refusal, Busy | DatabaseAway):
        log_trouble(refusal)
    if isinstance(refusal, DatabaseAway):  # The driver's words can name hosts and users.
        return error_reply(503, "The database is away, or its disk is full. The server's log says why.")
    return error_reply(refusal.status, str(refusal))


def _wants_a_page(request: Request) -> bool:
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    return "text/html" in request.headers.get("accept", "") and not path.startswith(("/api/", "/ajax-api/"))


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(Refusal)
    async def refused(_: Request, refusal: Refusal) -> Response:
        return refusal_reply(refusal)

    @app.exception_handler(RequestValidationError)
    async def bad_parameter(_: Request, error: RequestValidationError) -> Response:
        causes = [f"{'.'.join(map(str, item['loc'][1:]))}: {item['msg']}." for item in error.errors()[:5]]
        return error_reply(422, " ".join(causes))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        if error.status_code == 404 and _wants_a_page(request):
            return page(request, "missing.html", 404, title="No such page", what="Check the address.")
        return error_reply(error.status_code, str(error.detail), dict(error.headers or {}))

    @app.exception_handler(ClientDisconnect)
    async def left(_: Request, __: ClientDisconnect) -> Response:
        return error_reply(400, "The body ends early.")

    @app.exception_handler(Exception)
    async def unexpected(_: Request, __: Exception) -> Response:
        return error_reply(500, "stepwatch met a fault of its own. The server's log has the details.")
