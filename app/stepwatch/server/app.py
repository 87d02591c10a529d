"""Puts the server together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from stepwatch.resources import STATIC
from stepwatch.server import pages, schemas
from stepwatch.server.access import Access
from stepwatch.server.background import Background
from stepwatch.server.edge import Edge
from stepwatch.server.errors import handle_errors
from stepwatch.server.rendering import Assets
from stepwatch.server.routes import (
    analysis,
    export,
    health,
    ingestion,
    launches,
    mlflow,
    prometheus,
    reading,
    runs,
    sign_in,
)
from stepwatch.server.services import Services
from stepwatch.server.settings import Settings
from stepwatch.server.shortcut import Shortcut
from stepwatch.store import Store


def create_app(settings: Settings) -> FastAPI:
    """The database is opened when the app starts, and closed once accepted writes are committed."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with Store(settings.database) as store:
            app.state.services = Services(settings, store)
            background = Background(app.state.services)
            background.start()
            try:
                yield
            finally:
                background.stop()

    app = FastAPIOffline(
        title="stepwatch",
        summary="Training jobs report here; dashboards and scripts read what it means.",
        version=version("stepwatch"),
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},
        lifespan=lifespan,
        responses=schemas.PROBLEMS,
        swagger_ui_parameters={"validatorUrl": None},
    )
    handle_errors(app)
    app.include_router(ingestion.router)  # First, since routes are tried in order.
    app.include_router(reading.router)
    app.include_router(analysis.router)
    app.include_router(runs.router)
    app.include_router(launches.router)
    app.include_router(export.router)
    app.include_router(prometheus.router)
    app.include_router(mlflow.router)
    app.include_router(health.router)
    app.include_router(sign_in.router)
    app.include_router(pages.router)
    app.mount("/static", Assets(directory=STATIC), "static")
    app.add_middleware(Shortcut, root_path=settings.root_path)
    app.add_middleware(Access, settings=settings)
    app.add_middleware(Edge, root_path=settings.root_path)
    return app
