"""The view that a page's URL holds, as bounded parameters."""

from typing import Annotated, cast

from fastapi import Depends, Query

from stepwatch.contract.errors import Invalid
from stepwatch.figures import Axis, Viewport, Zoom
from stepwatch.server import parameters as p

_NUMBER = r"-?[0-9]{1,17}(\.[0-9]{1,20})?"


async def _viewport(
    x: Axis = "step",
    zoom: Annotated[str | None, Query(pattern=f"^(step|time|elapsed)_{_NUMBER}_{_NUMBER}$")] = None,
    log: bool = False,
    smooth: Annotated[float, Query(ge=0, le=0.99)] = 0.6,
    outliers: bool = False,
    points: Annotated[int, Query(ge=16, le=2000)] = 600,
    metric: p.MetricName | None = None,
    rank: p.OneRank = None,
    node: p.Label | None = None,
) -> Viewport:
    zoomed = None
    if zoom is not None:
        axis, low, high = zoom.split("_")
        zoomed = Zoom(cast(Axis, axis), float(low), float(high))
        if zoomed.low >= zoomed.high:
            raise Invalid("zoom must begin before it ends.")
    return Viewport(x, zoomed, log, smooth, outliers, points, metric, rank, node)


Viewed = Annotated[Viewport, Depends(_viewport)]
