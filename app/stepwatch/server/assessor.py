"""Keeps every run's summary and findings current, with or without a browser open."""

import logging
import time

from stepwatch.analytics import Analytics, Diagnosis, Finding, analyse, assess
from stepwatch.contract.errors import DatabaseAway, NoSuchRun
from stepwatch.server.findings import FINDINGS_KEY, Observation, observe, record
from stepwatch.server.memo import analytics_key
from stepwatch.server.replies import encode
from stepwatch.server.services import Services
from stepwatch.server.summary import Summary, summarise
from stepwatch.store import Job, RunView

log = logging.getLogger(__name__)

LEAST_INTERVAL = 1.0
COST_FACTOR = 30  # One run takes at most about a thirtieth of a core.
COSTLY_INTERVAL = 2.0  # Viewers of a run that is assessed less often than this see the assessor's results.
LONGEST_SHARING = 8.0
RETRY_AFTER_FAULT_SECONDS = 60
FAULT_VERDICT = "stepwatch could not analyse this run; the server's log says why."


def assess_if_due(services: Services, run_key: int, run_id: str) -> None:
    store = services.store
    with store.claim(Job.ASSESS, run_key) as claimed:
        if claimed and store.assessments.due(run_key):
            try:
                _assess(services, run_id)
            except NoSuchRun:
                return


def _looked_at(services: Services, view: RunView) -> tuple[Analytics, Observation]:
    """Both from one set of reads, and left where the run's viewers will find them."""
    figures: list[Analytics] = []

    def diagnosed(previous: list[Finding]) -> Diagnosis:
        analytics, diagnosis = assess(view, previous)
        figures.append(analytics)
        return diagnosis

    seen = observe(services, view, diagnosed, background=True)
    analytics = services.memo.get(
        view, analytics_key(), lambda: figures[0] if figures else analyse(view), background=True
    )
    return analytics, seen


def _assess(services: Services, run_id: str) -> None:
    started, seen = time.thread_time(), None
    with services.store.read(run_id) as view:
        try:
            analytics, seen = _looked_at(services, view)
            summary = summarise(view, analytics, seen.diagnosis)
            interval = max(LEAST_INTERVAL, COST_FACTOR * (time.thread_time() - started))
            if interval > COSTLY_INTERVAL:
                for key in (analytics_key(), FINDINGS_KEY):
                    services.memo.prolong(view, key, min(interval + COSTLY_INTERVAL, LONGEST_SHARING))
        except DatabaseAway:
            raise
        except Exception:  # One run's odd data must not stop the list or the other runs.
            log.exception("Could not analyse run %s.", run_id)
            summary, interval = (
                Summary(view.now, view.status, FAULT_VERDICT, "warning"),
                RETRY_AFTER_FAULT_SECONDS,
            )
    if seen is not None:
        record(services, seen, always=True)
    document = encode(summary).decode()
    services.store.assessments.save_summary(
        view.key, view.version, view.status, time.time() + interval, document, summary.sort_keys()
    )
