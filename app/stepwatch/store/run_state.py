"""A run's attempts, ranks and GPUs, as the writer holds them from one commit to the next.

Every write raises the run's version. While that is still the one this process left, nothing is read again.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import sqlalchemy as sa

from stepwatch.store import schema
from stepwatch.store.statements import Row, in_chunks, plain_rows

MOST_HELD_ROWS = 50_000


def _rows_of(table: sa.Table, *keys: str) -> Any:
    return sa.select(table).where(*(table.c[name] == sa.bindparam(name) for name in ("run_key", *keys)))


_ATTEMPT = _rows_of(schema.attempts, "attempt")
_RANKS = _rows_of(schema.ranks, "attempt").where(
    schema.ranks.c.rank.in_(sa.bindparam("ranks", expanding=True))
)
_GPUS_OF_NODE = _rows_of(schema.gpus, "node")
_GPU_COUNT = sa.select(sa.func.count()).where(schema.gpus.c.run_key == sa.bindparam("run_key"))
_RANK_COLUMNS = schema.ranks.c.keys()


class RunState:
    """Hands out rows to change in place, and notes which it handed out. Use it under the run's lock."""

    def __init__(self, run_key: int) -> None:
        self._key = {"run_key": run_key}
        self._attempts: dict[int, Row] = {}
        self._ranks: dict[tuple[int, int], Row] = {}
        self._gpus: dict[str, dict[str, Row]] = {}
        self._gpu_count: int | None = None
        self._changed: dict[sa.Table, dict[Hashable, Row]] = defaultdict(dict)

    def __len__(self) -> int:
        return len(self._attempts) + len(self._ranks) + sum(map(len, self._gpus.values()))

    def take_changes(self) -> dict[sa.Table, list[Row]]:
        changed, self._changed = self._changed, defaultdict(dict)
        return {table: list(rows.values()) for table, rows in changed.items()}

    def attempt(self, connection: sa.Connection, number: int, ranks: Iterable[int], now: float) -> Row:
        """Also reads these ranks of it, for `rank`."""
        if number not in self._changed[schema.attempts]:
            key = self._key | {"attempt": number}
            if number not in self._attempts:
                stored = connection.execute(_ATTEMPT, key).first()
                blank = dict.fromkeys(schema.attempts.c.keys()) | key | {"first_seen": now}
                self._attempts[number] = blank if stored is None else stored._asdict()
            for part in in_chunks([rank for rank in ranks if (number, rank) not in self._ranks]):
                for values in plain_rows(connection, _RANKS, key | {"ranks": part}):
                    row = dict(zip(_RANK_COLUMNS, values, strict=True))
                    self._ranks[number, row["rank"]] = row
            self._changed[schema.attempts][number] = self._attempts[number]
        return self._attempts[number]

    def rank(self, attempt: int, number: int) -> Row:
        key = attempt, number
        if key not in self._ranks:
            self._ranks[key] = dict.fromkeys(_RANK_COLUMNS) | self._key | {"attempt": attempt, "rank": number}
        self._changed[schema.ranks][key] = self._ranks[key]
        return self._ranks[key]

    def gpu(self, connection: sa.Connection, node: str, identity: str) -> Row:
        """A new GPU gets the next slot, and has no `latest`."""
        key = self._key | {"node": node}
        if node not in self._gpus:
            found = plain_rows(connection, _GPUS_OF_NODE, key)
            rows = (dict(zip(schema.gpus.c.keys(), values, strict=True)) for values in found)
            self._gpus[node] = {row["identity"]: row for row in rows}
        own = self._gpus[node]
        if identity not in own:
            if self._gpu_count is None:
                self._gpu_count = connection.execute(_GPU_COUNT, self._key).scalar_one()
            own[identity] = key | {"identity": identity, "slot": self._gpu_count, "latest": None}
            self._gpu_count += 1
        self._changed[schema.gpus][node, identity] = own[identity]
        return own[identity]


class HeldStates:
    """The states of the runs written most recently."""

    def __init__(self) -> None:
        self._held: dict[int, tuple[Hashable, RunState, int]] = {}
        self._rows = 0

    def take(self, run: Row) -> RunState:
        """It is held again only by `keep`, so a transaction that fails leaves nothing behind."""
        stamp, state, rows = self._held.pop(run["key"], (None, None, 0))
        self._rows -= rows
        return state if state is not None and stamp == _stamp(run) else RunState(run["key"])

    def keep(self, run: Row, state: RunState) -> None:
        """Once `run` and `state` are committed."""
        rows = len(state) + 1
        self._held[run["key"]] = _stamp(run), state, rows
        self._rows += rows
        while self._rows > MOST_HELD_ROWS:
            self._rows -= self._held.pop(next(iter(self._held)))[2]


def _stamp(run: Row) -> Hashable:
    """With the times, since a restored database may use a key and a version again."""
    return run["created_at"], run["version"], run["updated_at"]
