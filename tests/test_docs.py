"""The manual names everything that a user can reach."""

import re

from stepwatch.cli import COMMANDS
from stepwatch.server.app import create_app
from stepwatch.server.routes import mlflow, prometheus
from stepwatch.server.settings import Settings
from tests.support import ROOT

PAGES = {path: path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
MANUAL = "\n".join(PAGES.values())


def missing(names, text=MANUAL):
    return [name for name in names if name not in text]


def test_every_route():
    paths = create_app(Settings()).openapi()["paths"]
    routes = [f"`{method.upper()} {path}`" for path, methods in paths.items() for method in methods]
    assert missing(routes, PAGES[ROOT / "docs/api.md"]) == []
    assert missing(f"`{path}`" for _, path in mlflow.HANDLERS) == []


def test_every_command_and_gauge():
    assert missing(f"stepwatch {name}" for name in COMMANDS) == []
    assert missing(f"`{name}`" for name, _ in prometheus.GAUGES.values()) == []


def test_every_environment_variable():
    source = "\n".join(path.read_text() for path in ROOT.glob("app/**/*.py"))
    assert missing(set(re.findall(r"STEPWATCH_[A-Z_]+", source))) == []


def test_links_and_named_tests_exist():
    for page, text in PAGES.items():
        targets = re.findall(r"\]\((?!https?:)([^)#]+)", text)
        assert [target for target in targets if not (page.parent / target).exists()] == [], page
    named = re.findall(r"`(\w+/test_\w+\.py)`", PAGES[ROOT / "docs/reliability.md"])
    assert named
    assert [name for name in named if not (ROOT / "tests" / name).exists()] == []
