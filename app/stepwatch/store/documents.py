"""Small JSON documents that all server processes share."""

import json
import time
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from stepwatch.store.database import Database
from stepwatch.store.schema import documents
from stepwatch.store.statements import insert_for

Document = dict[str, Any]

OF_A_RUN = "run "  # A kind that starts so is keyed by run id, and goes when the run is deleted.


class Documents:
    """Those of one kind. With `lifetime`, one that is unchanged for that many seconds is forgotten."""

    def __init__(self, database: Database, kind: str, lifetime: float | None = None) -> None:
        self._database, self._kind, self._lifetime = database, kind, lifetime

    def get(self, key: str) -> Document | None:
        query = sa.select(documents.c.document).where(self._is(key), ~self._expired())
        with self._database.reading() as connection:
            return json.loads(connection.scalar(query) or "null")

    def all(self) -> dict[str, Document]:
        query = sa.select(documents.c.key, documents.c.document).where(documents.c.kind == self._kind)
        with self._database.reading() as connection:
            return {key: json.loads(text) for key, text in connection.execute(query.where(~self._expired()))}

    def update(self, key: str, change: Callable[[Document | None], Document]) -> Document:
        """Replaces the document by `change` of it, under a lock that holds across processes."""
        with self._database.writing() as connection:
            blank = {"kind": self._kind, "key": key, "updated_at": time.time(), "document": "null"}
            connection.execute(documents.delete().where(documents.c.kind == self._kind, self._expired()))
            connection.execute(insert_for(connection, documents).values(blank).on_conflict_do_nothing())
            locked = sa.select(documents.c.document).where(self._is(key)).with_for_update()
            stored = connection.execute(locked).scalar_one()
            document = change(json.loads(stored))
            if (text := json.dumps(document)) != stored:
                connection.execute(
                    documents.update().where(self._is(key)).values(document=text, updated_at=time.time())
                )
            return document

    def _is(self, key: str) -> sa.ColumnElement[bool]:
        return (documents.c.kind == self._kind) & (documents.c.key == key)

    def _expired(self) -> sa.ColumnElement[bool]:
        return sa.false() if self._lifetime is None else documents.c.updated_at < time.time() - self._lifetime
