"""plotly.js from the installed package, since clusters have no internet."""

import functools
import gzip
from importlib.metadata import distribution, version
from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.responses import FileResponse

router = APIRouter()

PLOTLY = Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js")))
PLOTLY_PATH = f"/static/plotly-{version('plotly')}.min.js"
_FOR_GOOD = {"Cache-Control": "public, max-age=31536000, immutable", "Vary": "Accept-Encoding"}


@functools.cache
def _compressed() -> bytes:
    return gzip.compress(PLOTLY.read_bytes(), 4)


@router.get(PLOTLY_PATH)
def plotly_js(request: Request) -> Response:
    if "gzip" in request.headers.get("accept-encoding", ""):
        return Response(_compressed(), 200, _FOR_GOOD | {"Content-Encoding": "gzip"}, "text/javascript")
    return FileResponse(PLOTLY, headers=_FOR_GOOD, media_type="text/javascript")
