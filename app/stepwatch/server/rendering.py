"""HTML from the templates, under a strict Content-Security-Policy."""

from typing import Any

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse

from stepwatch.resources import TEMPLATES
from stepwatch.server.services import services

# Plotly writes inline styles, and draws heat maps as data: images.
CONTENT_SECURITY_POLICY = (
    "default-src 'self'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "object-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'self'"
)

templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES), autoescape=True, undefined=jinja2.StrictUndefined
)


def page(request: Request, template: str, status_code: int = 200, **context: Any) -> HTMLResponse:
    """Templates get `root` (the sub-path), `role` and `signed_in` besides the context."""
    settings, role = services(request).settings, request.scope["role"]
    common = {"root": settings.root_path, "role": role, "signed_in": bool(settings.tokens and role)}
    headers = {"Content-Security-Policy": CONTENT_SECURITY_POLICY, "Cache-Control": "no-store"}
    return HTMLResponse(templates.get_template(template).render(common | context), status_code, headers)
