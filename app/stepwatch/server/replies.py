"""Strict JSON replies."""

from typing import Any

import msgspec
import numpy as np
from starlette.responses import Response

RETRY_AFTER_SECONDS = 1


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise NotImplementedError(type(value))


encode = msgspec.json.Encoder(enc_hook=_plain).encode


class JsonReply(Response):
    """Takes dataclasses and NumPy arrays too. NaN and infinity become null: see `spelled` to keep them."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return content if isinstance(content, bytes) else encode(content)


def error_reply(status: int, detail: str, headers: dict[str, str] | None = None) -> Response:
    headers = dict(headers or {})
    if status in (429, 503):
        headers["Retry-After"] = str(RETRY_AFTER_SECONDS)
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return JsonReply({"detail": detail.encode(errors="replace").decode()}, status, headers)
