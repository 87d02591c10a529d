"""Webhook alerts: their Slack-compatible messages, and delivery until it succeeds."""

import hashlib
import http.client
import logging
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from typing import Any

from stepwatch.analytics import Finding
from stepwatch.server.replies import encode
from stepwatch.store import Job, Store
from stepwatch.store.assessments import Alert

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10
LONGEST_RETRY_SECONDS = 300


@dataclass(frozen=True)
class Subject:
    id: str
    name: str
    created_at: float
    status: str


def about_finding(run: Subject, address: str, finding: Finding, earlier_alerts: int) -> Alert:
    opened = earlier_alerts % 2 == 0
    words = f"{finding.summary} {finding.advice}" if opened else finding.summary
    heading = finding.severity.capitalize() if opened else "Cleared"
    event = "finding_opened" if opened else "finding_cleared"
    return _alert(run, address, f"{finding.id} {earlier_alerts}", event, heading, words, finding=finding)


def about_end(run: Subject, address: str, end: str, verdict: str) -> Alert:
    return _alert(run, address, end, "run_ended", run.status.capitalize(), verdict)


def _alert(
    run: Subject, address: str, identity: str, event: str, heading: str, words: str, **more: Any
) -> Alert:
    event_id = hashlib.sha256(f"{run.id} {run.created_at} {identity}".encode()).hexdigest()[:24]
    url = f"{address}/runs/{run.id}"
    text = f"{heading}: {_slack_text(run.name)}. {_slack_text(words)} {url}"
    about = {"id": run.id, "name": run.name, "status": run.status, "url": url}
    return Alert(
        event_id, encode({"text": text, "event_id": event_id, "event": event, "run": about, **more}).decode()
    )


def _slack_text(text: str) -> str:
    """So that a run named `<!channel>` pings nobody."""
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirected POST becomes a GET, which would count as delivered."""

    def redirect_request(self, *_: Any) -> None:
        return None


class Courier:
    def __init__(self, store: Store, webhook_url: str) -> None:
        self._store, self._url = store, webhook_url
        self._unrecorded: set[str] = set()  # Delivered while the database was away.

    def deliver_due(self) -> None:
        queue = self._store.assessments
        if not queue.due_alerts():
            return
        with self._store.claim(Job.ALERT) as claimed:
            for alert in queue.due_alerts() if claimed else ():
                if alert.event_id not in self._unrecorded and (fault := _post(self._url, alert)):
                    delay = min(LONGEST_RETRY_SECONDS, 2**alert.tries)
                    # The address is a secret, so it stays out of the log.
                    log.warning(
                        "Alert %s was not delivered (%s). Next try in %d s.", alert.event_id, fault, delay
                    )
                    queue.settle_alert(alert, retry_at=time.time() + delay)
                    return
                self._unrecorded.add(alert.event_id)
                queue.settle_alert(alert, retry_at=None)
                self._unrecorded.discard(alert.event_id)


def _post(url: str, alert: Alert) -> str | None:
    """What went wrong, if anything."""
    headers = {"Content-Type": "application/json", "Idempotency-Key": alert.event_id}
    request = urllib.request.Request(url, alert.payload.encode(), headers)
    try:
        urllib.request.build_opener(_NoRedirects).open(request, timeout=TIMEOUT_SECONDS).close()
    except urllib.error.HTTPError as error:
        error.close()
        return f"status {error.code}"
    except (OSError, http.client.HTTPException, ValueError) as error:
        return type(getattr(error, "reason", error)).__name__
    return None
