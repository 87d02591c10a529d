"""HTML from the templates, under a strict Content-Security-Policy."""

import gzip
from typing import Any, TypeVar

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.staticfiles import StaticFiles

from stepwatch.analytics import units
from stepwatch.analytics.diagnosis import NO_STEP_IN_LOG, NO_STEP_YET
from stepwatch.resources import TEMPLATES
from stepwatch.server.services import services

# Plotly writes inline styles, and draws heat maps as data: images.
CONTENT_SECURITY_POLICY = (
    "default-src 'self'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "object-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'self'"
)

STYLESHEETS = ("theme.css", "base.css", "controls.css", "tables.css", "run.css")
COMPRESS_FROM_BYTES = 4096

Reply = TypeVar("Reply", bound=Response)

templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.globals["stylesheets"] = STYLESHEETS
templates.filters |= {
    name: getattr(units, name)
    for name in ("number", "compact", "duration", "size", "percent", "listed", "throttle_reasons")
}
# A tick would say that all is well with a run of which nothing is known.
templates.filters["tone"] = lambda severity, verdict: (
    "info" if severity == "ok" and verdict in (NO_STEP_YET, NO_STEP_IN_LOG) else severity
)
templates.filters["whole"] = lambda value: units.MISSING if value is None else f"{value:,.0f}"


class Assets(StaticFiles):
    """Browsers check these again on each load, so that an upgrade never mixes old and new modules."""

    def file_response(self, *args: Any, **named: Any) -> Response:
        reply = super().file_response(*args, **named)
        reply.headers["Cache-Control"] = "no-cache"
        return reply


def compressed(request: Request, reply: Reply) -> Reply:
    """Pages are often watched through an SSH tunnel."""
    if len(reply.body) >= COMPRESS_FROM_BYTES and "gzip" in request.headers.get("accept-encoding", ""):
        reply.body = gzip.compress(reply.body, 1)
        reply.headers.update({"Content-Encoding": "gzip", "Content-Length": str(len(reply.body))})
    return reply


def page(request: Request, template: str, status_code: int = 200, /, **context: Any) -> HTMLResponse:
    """Templates get `root` (the sub-path), `role` and `signed_in` besides the context."""
    settings, role = services(request).settings, request.scope["role"]
    common = {"root": settings.root_path, "role": role, "signed_in": bool(settings.tokens and role)}
    headers = {"Content-Security-Policy": CONTENT_SECURITY_POLICY, "Cache-Control": "no-store"}
    text = templates.get_template(template).render(common | context)
    return compressed(request, HTMLResponse(text, status_code, headers))
