"""What is known of a run besides its values, and the one front through which values are read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from stepwatch.contract.config import RunConfig
from stepwatch.contract.limits import MAX_STEP
from stepwatch.data.buckets import Buckets, RankBuckets
from stepwatch.data.points import Points


@dataclass(frozen=True)
class Attempt:
    """Steps and times are those of all its values, superseded or not. `*_seen` is the server's clock."""

    attempt: int
    first_step: int | None = None
    last_step: int | None = None
    first_time: float | None = None
    last_time: float | None = None
    resume_step: int | None = None  # From here on it supersedes earlier attempts.
    status: str | None = None  # How it ended, if a rank said so.
    error: str | None = None
    failed_rank: int | None = None
    ended_at: float | None = None
    first_seen: float | None = None


# Ranks and GPUs are read by the thousand, and a frozen dataclass takes several times as long to make.
@dataclass(unsafe_hash=True)
class Rank:
    """One rank in one attempt. `*_seen` is the server's clock."""

    attempt: int
    rank: int
    last_seen: float
    node: str | None = None
    stage: int | None = None
    step: int | None = None  # The newest that it logged.
    step_seen: float | None = None  # When that step arrived.
    heartbeat_step: int | None = None
    phase: str | None = None
    phase_age: float | None = None  # As of heartbeat_seen.
    heartbeat_seen: float | None = None
    status: str | None = None  # What it said when it ended.


@dataclass
class Gpu:
    slot: int  # Stands in the `rank` column of GPU readings.
    node: str
    index: int
    uuid: str | None = None
    name: str | None = None
    rank: int | None = None
    latest: Mapping[str, float] = field(default_factory=dict)  # `time` and the fields reported then.


@dataclass(frozen=True)
class Event:
    kind: str
    time: float | None = None
    step: int | None = None
    rank: int | None = None
    node: str | None = None
    message: str | None = None


@dataclass(frozen=True)
class RunFacts:
    id: str
    config: RunConfig
    status: str
    now: float  # The server's clock.
    stall_after: float
    last_seen: float | None  # When anything last arrived.
    step_seen: float | None  # When the newest attempt's step last advanced.
    metrics: frozenset[str]
    loss_metric: str | None
    attempts: Sequence[Attempt]  # Oldest first.


class Columns(Protocol):
    """Values by metric name. Ranges include both ends, and an unknown name gives no rows."""

    def points(
        self, metric: str, first_step: int = 0, last_step: int = MAX_STEP, rank: int | None = None
    ) -> Points:
        """Exact values. The cost grows with the range times the ranks: keep it bounded."""

    def tail(self, metric: str, steps: int, last_step: int = MAX_STEP) -> Points:
        """Exact values of the newest `steps` logged steps up to `last_step`."""

    def buckets(
        self, metric: str, most: int, first_step: int = 0, last_step: int = MAX_STEP, rank: int | None = None
    ) -> tuple[Buckets, int]:
        """At most `most` buckets (a row for each attempt in one), and their level.

        Step for step if that fits. Cheap for any length of run, unless one `rank` of many is asked for.
        """

    def rank_buckets(
        self, metric: str, level: int, first_step: int = 0, last_step: int = MAX_STEP
    ) -> RankBuckets:
        """Each rank's statistics. Cheap for well-known metrics and GPU fields, at up to 64 buckets."""


class RunReader(Protocol):
    """One consistent view of a run."""

    @property
    def facts(self) -> RunFacts: ...

    @property
    def kept(self) -> Columns:
        """The lineage that counts: superseded values are left out."""

    @property
    def gpu_readings(self) -> Columns:
        """By GPU field. `step` is the reading's time in Unix milliseconds and `rank` is `Gpu.slot`."""

    def of_attempt(self, attempt: int) -> Columns:
        """All that one attempt logged, superseded or not."""

    def ranks(self) -> Sequence[Rank]:
        """By attempt, then rank."""

    def gpus(self) -> Sequence[Gpu]:
        """By node, then index."""

    def events(self) -> Sequence[Event]:
        """In order of arrival."""
