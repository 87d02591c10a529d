"""Hands the busiest requests straight to their routes.

FastAPI's routing and parameter solving cost more than storing a small batch does, and a large job sends
hundreds a second. The routes stay registered, so the OpenAPI document and the 405s are as usual.
"""

import re

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from stepwatch.contract.errors import Refusal
from stepwatch.server.errors import refusal_reply
from stepwatch.server.routes import ingestion

_ROUTES = {
    "metrics": ingestion.post_metrics,
    "heartbeat": ingestion.post_heartbeat,
    "gpu": ingestion.post_gpu,
}


class Shortcut:
    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app = app
        self._path = re.compile(rf"{re.escape(root_path)}/api/v1/runs/([^/]+)/({'|'.join(_ROUTES)})")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or not (match := self._path.fullmatch(scope["path"])):
            return await self._app(scope, receive, send)
        try:
            reply = await _ROUTES[match[2]](Request(scope, receive), match[1])
        except Refusal as refusal:
            reply = refusal_reply(refusal)
        except ClientDisconnect:
            return None
        return await reply(scope, receive, send)
