"""plotly.js from the installed package, since clusters have no internet."""

import functools
import gzip
import re
from importlib.metadata import distribution, version
from pathlib import Path

from fastapi import APIRouter, Request, Response

router = APIRouter()

PLOTLY = Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js")))
PLOTLY_PATH = f"/static/plotly-{version('plotly')}.min.js"
_FOR_GOOD = {"Cache-Control": "public, max-age=31536000, immutable", "Vary": "Accept-Encoding"}


# The bundle ends by running the module of each of some fifty kinds of chart, maps and WebGL among them.
_EVERY_KIND = re.compile(r"\.register\(\[((?:[\w$]+\(\),){30,}[\w$]+\(\))\]\)")
_UP_TO_HEAT_MAPS = (
    ".register((all=>{const some=[];for(const load of all){some.push(load());"
    'if(some.at(-1).name==="heatmap")break}return some})([%s]))'
)


def plotly_source() -> str:
    """It sets up only the kinds up to heat maps, which takes a quarter of the time. Scatter is built in.

    A bundle that is laid out otherwise is left as it is.
    """
    source = PLOTLY.read_text("utf-8")
    return _EVERY_KIND.sub(lambda found: _UP_TO_HEAT_MAPS % found[1].replace("()", ""), source, count=1)


@functools.cache
def _compressed() -> bytes:
    return gzip.compress(plotly_source().encode(), 4)


@router.get(PLOTLY_PATH)
def plotly_js(request: Request) -> Response:
    if "gzip" in request.headers.get("accept-encoding", ""):
        return Response(_compressed(), 200, _FOR_GOOD | {"Content-Encoding": "gzip"}, "text/javascript")
    return Response(plotly_source(), 200, _FOR_GOOD, "text/javascript")
