"""plotly.js from the installed package, since clusters have no internet, cut down to what the charts use."""

import functools
import re
from importlib.metadata import distribution
from pathlib import Path

PLOTLY = Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js")))

# The last module registers some fifty kinds of chart, maps and WebGL among them. Scatter is built in.
_LAST_MODULE = re.compile(
    r"var [\w$]+=[\w$]+\(\([\w$]+,[\w$]+\)=>\{[^{}]*"
    r"\.register\(\[(?P<kinds>(?:[\w$]+\(\),){30,}[\w$]+\(\))\]\)"
)
# The heat map's description, and the module that follows and exports it.
_HEAT_MAP = re.compile(r'name:"heatmap",[^;]*;var (?P<name>[\w$]+)=[^;]*;[\w$]+\.exports=[\w$]+\(\)\}\);')


def trimmed(bundle: str) -> str:
    """Each module stands after all that it needs, so those after the heat map can go: three quarters of it.

    The licence notices at both ends stay. A bundle that is laid out otherwise is left as it is.
    """
    heat_map = _HEAT_MAP.search(bundle)
    last = _LAST_MODULE.search(bundle, max(bundle.rfind(".register([") - 200, 0))
    if not heat_map or not last or (wanted := f"{heat_map['name']}()") not in last["kinds"].split(","):
        return bundle
    start, stop = last.span("kinds")
    return bundle[: heat_map.end()] + bundle[last.start() : start] + wanted + bundle[stop:]


def _compiled_early(bundle: str) -> str:
    """Browsers compile a function in brackets as it downloads, instead of parsing it twice."""
    head, opening, rest = bundle.partition("self : this, () => {")
    if not opening or not rest.endswith("return Plotly;\n}));"):
        return bundle
    return f"{head}self : this, (() => {{{rest.removesuffix(';')});"


@functools.cache
def plotly_source() -> str:
    return _compiled_early(trimmed(PLOTLY.read_text("utf-8")))
