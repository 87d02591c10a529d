"""What each panel of a run's page is rendered from. The templates are in templates/panels/."""

import re
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from statistics import median_low
from typing import Any
from urllib.parse import urlencode

import msgspec

from stepwatch.analytics import Analytics, Diagnosis, Finding, RankRow, analyse, rank_table
from stepwatch.analytics.units import throttle_reasons
from stepwatch.analytics.view import DEFAULT_WINDOW
from stepwatch.contract.metrics import LIVE_STATUSES
from stepwatch.data.lazy import cached_property
from stepwatch.data.run import Gpu
from stepwatch.figures.canvas import SERIES
from stepwatch.figures.gpus import READINGS
from stepwatch.figures.speed import PHASES
from stepwatch.server.memo import Memo, analytics_key
from stepwatch.server.pages import settings
from stepwatch.server.pages.headline import Figure, headline, updates
from stepwatch.store import RunView
from stepwatch.store.runs import DEFAULT_PROJECT

RANKS_PER_PAGE = 8
LARGE_FROM_RANKS = 128  # The page of such a run refreshes all but its curves less often.
MOST_METRICS = 5000
MOST_EVENTS = 50
CLOCK_REFRESH_SECONDS = 15  # A live run's figures also change as time passes.
RANK_COLUMNS = frozenset(column.name for column in fields(RankRow))
RANK_METRICS = ("grad_norm", "staleness", "tokens")
POWER_CAP = 0x4  # Usual for a busy GPU.

_CHART_OF_KIND = {
    **dict.fromkeys(("straggler", "uneven_load", "stage_imbalance", "stalled", "rank_lost"), "ranks"),
    **dict.fromkeys(("input_bound", "communication_bound"), "time"),
    **dict.fromkeys(("gpu_throttled", "gpu_errors", "memory_pressure", "memory_leak"), "gpus"),
    **dict.fromkeys(("clipping_saturated", "staleness_exceeded"), "updates"),
    **dict.fromkeys(("slowdown", "plan_mismatch", "deadline_at_risk"), "throughput"),
}


@dataclass(frozen=True)
class _Stored:
    findings: list[Finding] = field(default_factory=list)


def stored_findings(view: RunView) -> list[Finding]:
    """As last worked out, so that a chart need not wait for them."""
    return msgspec.json.decode(view.shown_findings() or "{}", type=_Stored).findings


def stamp(view: RunView) -> str:
    """Changes whenever anything on the run's page may have."""
    tick = int(view.now / CLOCK_REFRESH_SECONDS) if view.status in LIVE_STATUSES else 0
    return (
        f"{view.key}.{view.version}.{view.status}.{tick}.{zlib.crc32((view.shown_findings() or '').encode())}"
    )


def natural(name: str) -> list[Any]:
    """A sort key that puts layer2 before layer10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name.casefold()))]


@dataclass(frozen=True)
class Node:
    name: str
    gpus: list[Gpu]

    def readings(self, name: str) -> list[float]:
        return [value for gpu in self.gpus if (value := gpu.latest.get(name)) is not None]

    @property
    def held_back(self) -> list[str]:
        masks = (int(mask) & ~POWER_CAP for mask in self.readings("throttle_reasons"))
        return list(dict.fromkeys(words for mask in masks for words in throttle_reasons(mask)))


class RunPanels:
    """Templates read these; each costs something only if its panel asks."""

    def __init__(self, view: RunView, memo: Memo, fresh: bool = False) -> None:
        self.view, self._memo, self._fresh = view, memo, fresh
        self.id, self.status = view.id, view.status
        self.name = view.settings.get("name") or view.id
        self.project = view.settings.get("project") or DEFAULT_PROJECT
        self.tags, self.notes = view.settings.get("tags", []), view.settings.get("notes", "")

    def shared(self, key: Any, compute: Callable[[], Any]) -> Any:
        return self._memo.get(self.view, key, compute, self._fresh)

    @cached_property
    def analytics(self) -> Analytics:
        return self.shared(analytics_key(), lambda: analyse(self.view))

    @cached_property
    def ranks(self) -> list[RankRow]:
        return self.shared(("ranks", DEFAULT_WINDOW), lambda: rank_table(self.view))

    @property
    def headline(self) -> list[Figure]:
        return headline(self.analytics, self.outline["ranks"])

    @property
    def updates(self) -> list[Figure]:
        return updates(self.analytics, self.view.facts.config)

    @property
    def config(self) -> dict[str, list[tuple[str, str, bool]]]:
        return settings.by_section(self.view.settings)

    @cached_property
    def outline(self) -> dict[str, Any]:
        """Which sections the run has anything for."""

        def work_out() -> dict[str, Any]:
            config, names = self.view.facts.config, self.view.metrics
            clipped = config.training is not None and config.training.gradient_clipping is not None
            charted = {"staleness": True, "grad_norm": clipped, "gradient_bytes_sent": True}
            update_metrics = [name for name, wanted in charted.items() if wanted and name in names]
            compressed = config.distributed is not None and config.distributed.compress_gradients
            ranks = len({rank.rank for rank in self.view.ranks()})
            return {
                "ranks": ranks,
                "large": ranks >= LARGE_FROM_RANKS,
                "updates": bool(update_metrics or clipped or compressed or config.async_sgd),
                "update_metrics": update_metrics,
            }

        return self.shared("outline", work_out)

    def rank_page(self, sort: str, page: int, size: int = RANKS_PER_PAGE) -> dict[str, Any]:
        column = sort.removeprefix("-")
        known = [row for row in self.ranks if getattr(row, column) is not None]
        known.sort(key=lambda row: getattr(row, column), reverse=sort.startswith("-"))
        rows = known + [row for row in self.ranks if getattr(row, column) is None]
        page = min(page, max(1, -(-len(rows) // size)))
        return {
            **{"rows": rows[(page - 1) * size : page * size], "page": page, "size": size, "total": len(rows)},
            "columns": {name for name in RANK_COLUMNS if any(getattr(row, name) is not None for row in rows)},
            "longest": max((row.work_time or 0 for row in rows), default=0),
            "phases": PHASES,
        }

    def usual_work(self, own: RankRow) -> float | None:
        """The work time of the rank that the heat map compares `own` with. None if it has no peers."""
        timed = [row for row in self.ranks if row.work_time]
        if len({row.stage for row in timed}) < len(timed):
            timed = [row for row in timed if row.stage == own.stage]
        return median_low(row.work_time or 0 for row in timed) if len(timed) > 1 else None

    def metrics_of_rank(self, rank: int) -> list[str]:
        """Those worth a chart on its page. Often only rank 0 logs them."""
        logged = [name for name in RANK_METRICS if name in self.view.metrics]
        return [name for name in logged if len(self.view.kept.buckets(name, 16, rank=rank)[0])]

    @cached_property
    def nodes(self) -> list[Node]:
        """Those that are held back come first."""
        by_name: dict[str, list[Gpu]] = {}
        for gpu in self.view.gpus():
            by_name.setdefault(gpu.node, []).append(gpu)
        nodes = [Node(name, gpus) for name, gpus in by_name.items()]
        return sorted(nodes, key=lambda node: (not node.held_back, natural(node.name)))

    def node(self, name: str | None) -> Node:
        return next((node for node in self.nodes if node.name == name), self.nodes[0])

    @staticmethod
    def hue(place: int) -> str:
        return SERIES[place % len(SERIES)]

    @staticmethod
    def gpu_charts(node: Node) -> dict[str, str]:
        return {name: reading.title for name, reading in READINGS.items() if node.readings(name)}

    def metric_groups(self, search: str) -> tuple[dict[str, list[str]], int]:
        return grouped(self.view.metrics - {self.view.loss_metric or ""}, search)

    @property
    def events(self) -> tuple[list[Any], int]:
        events = self.view.events()
        return list(events[: -MOST_EVENTS - 1 : -1]), len(events)


def grouped(names: Iterable[str], search: str) -> tuple[dict[str, list[str]], int]:
    """Names that hold every word of `search`, by what comes before their first slash, and how many match."""
    words = search.casefold().split()
    found = sorted((name for name in names if all(word in name.casefold() for word in words)), key=natural)
    groups: dict[str, list[str]] = {"": []}
    for name in found[:MOST_METRICS]:
        prefix, slash, _ = name.partition("/")
        groups.setdefault(prefix if slash else "", []).append(name)
    return {prefix: members for prefix, members in groups.items() if members}, len(found)


def chart_link(finding: Finding) -> str:
    """The query and fragment of the finding's chart, zoomed to its steps with some of what came before."""
    view, section = {}, _CHART_OF_KIND.get(finding.kind, "loss")
    if finding.first_step is not None and finding.last_step is not None:
        margin = max(20, (finding.last_step - finding.first_step) // 4)
        view["zoom"] = f"step_{max(0, finding.first_step - margin)}_{finding.last_step + margin}"
    if section == "gpus" and finding.nodes:
        view["node"] = finding.nodes[0]
    if metric := finding.evidence.get("metric") if finding.kind == "overfitting" else None:
        view["q"], section = metric, "metrics"
    return f"?{urlencode(view)}#{section}"


def leading(diagnosis: Diagnosis) -> Finding | None:
    """The finding that the verdict speaks of."""
    return next((each for each in diagnosis.findings if each.active and each.severity != "info"), None)


def naming(diagnosis: Diagnosis, rank: int) -> list[Finding]:
    return [each for each in diagnosis.findings if rank in each.ranks]
