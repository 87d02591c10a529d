"""One small pure detector for each kind of finding."""

from stepwatch.analytics.findings import Finding
from stepwatch.analytics.view import RunView


def detect_all(view: RunView) -> list[Finding]:
    return []
