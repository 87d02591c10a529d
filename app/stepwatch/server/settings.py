"""How a server is set up. Secrets come from the environment only, so they are in no process list."""

import ipaddress
import os
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from stepwatch.contract.limits import DEFAULT_PORT

DEFAULT_DATABASE = "stepwatch.db"
TOKEN_VARIABLES = {
    "admin": "STEPWATCH_TOKEN",
    "ingest": "STEPWATCH_INGEST_TOKEN",
    "read": "STEPWATCH_READ_TOKEN",
}


class BadSettings(Exception):
    pass


def default_database() -> str:
    return os.environ.get("STEPWATCH_DB") or DEFAULT_DATABASE


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.rstrip(".") == "localhost"


@dataclass(frozen=True)
class Settings:
    database: str = field(default=DEFAULT_DATABASE, repr=False)
    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    root_path: str = ""
    public_url: str | None = None
    https: bool = False
    tokens: dict[str, str] = field(default_factory=dict, repr=False)  # By role.
    webhook_url: str | None = field(default=None, repr=False)

    @classmethod
    def from_options(
        cls, database: str, host: str, port: int, root_path: str | None, public_url: str | None, https: bool
    ) -> Self:
        tokens = {role: os.environ.get(variable, "").strip() for role, variable in TOKEN_VARIABLES.items()}
        tokens = {role: token for role, token in tokens.items() if token}
        if not is_loopback(host) and "admin" not in tokens:
            raise BadSettings(
                f"Anyone who can reach {host} could read and delete runs. Set STEPWATCH_TOKEN first."
            )
        if len(set(tokens.values())) < len(tokens):
            raise BadSettings(f"{', '.join(TOKEN_VARIABLES.values())} must differ from one another.")
        webhook_url = os.environ.get("STEPWATCH_WEBHOOK_URL", "").strip() or None
        _check_url("STEPWATCH_WEBHOOK_URL", webhook_url)
        _check_url("--public-url", public_url)
        root = (urlsplit(public_url or "").path if root_path is None else root_path).strip("/")
        root = f"/{root}" if root else ""
        if public_url:
            public_url = public_url.rstrip("/")
            public_url += "" if urlsplit(public_url).path else root
        return cls(database, host, port, root, public_url or None, https, tokens, webhook_url)

    @property
    def url(self) -> str:
        """Where a person finds the dashboard."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        host = f"[{host}]" if ":" in host else host
        return self.public_url or f"{'https' if self.https else 'http'}://{host}:{self.port}{self.root_path}"


def _check_url(name: str, url: str | None) -> None:
    try:
        parts = urlsplit(url or "")
        sound = not url or (parts.scheme in ("http", "https") and parts.hostname and parts.port != 0)
    except ValueError:
        sound = False
    if not sound:
        raise BadSettings(f"{name} must be an address that starts with http:// or https://.")
