"""Most ranks spend much of each step waiting for data. One rank with a slow loader is a straggler."""

from stepwatch.analytics.findings import Finding, finding
from stepwatch.analytics.phase_episodes import phase_episodes
from stepwatch.analytics.stats import row_maxima
from stepwatch.analytics.units import duration, percent
from stepwatch.analytics.view import RunView
from stepwatch.analytics.work_history import seconds_lost, stage_medians, work_history

NOTICED_SHARE = 0.12
WARNED_SHARE = 0.2


def detect(view: RunView) -> list[Finding]:
    history = work_history(view)
    if not view.has("data_time") or not len(history):
        return []
    # In a pipeline only the first and last stages load data.
    seconds = row_maxima(stage_medians(history.matrix(lambda each: each.of("data_time")), history.stages))
    found = []
    for each in phase_episodes(history, seconds, NOTICED_SHARE):
        if each.share > 1:
            continue
        span = each.episode.first_step, each.episode.last_step
        before = "" if each.usual is None else f", up from {duration(each.usual)}"
        found.append(
            finding(
                view,
                "input_bound",
                each.severity(WARNED_SHARE),
                span,
                active=each.episode.active,
                summary=f"Waiting for data {'takes' if each.episode.active else 'took'} "
                f"{percent(each.share)} "
                f"of each step ({duration(each.seconds)}{before}).",
                evidence={
                    "phase": "data",
                    "share": each.share,
                    "seconds": each.seconds,
                    "usual_seconds": each.usual,
                },
                advice="Add loader workers, prefetch and pin memory, or move the data to faster storage.",
                slowdown=each.slowdown,
                seconds=seconds_lost(view, *span, each.slowdown),
            )
        )
    return found
