import os
import time

import numpy as np
import pytest
import sqlalchemy as sa

from stepwatch.contract.errors import Busy
from stepwatch.server import assessor
from stepwatch.server.services import Services
from stepwatch.server.settings import Settings
from stepwatch.store import Job, Store, ingest, schema, tiles
from stepwatch.store.catalog import RunQuery
from tests.support.store import write_columns


def write_noise(store, run_id, steps=50_000):
    rng = np.random.default_rng(1)
    values = {f"m{i}": (2 + rng.normal(0, 0.1, steps)).astype(np.float32).tolist() for i in range(10)}
    times = (1.7e9 + np.cumsum(rng.integers(240, 260, steps)) / 1000).tolist()
    write_columns(store, run_id, step=range(steps), time=times, **values)


def test_values_take_little_room_and_deleting_gives_it_back(tmp_path):
    def size():
        return sum(os.path.getsize(path) for path in tmp_path.iterdir())

    with Store(str(tmp_path / "db")) as store:
        store.compact()
        empty = size()
        write_noise(store, "run")
        store.compact()
        assert 2 < (size() - empty) / 500_000 < 3.5
        store.delete_run("run")
        store.compact()
        assert size() < empty + 100_000


def test_deleting_leaves_no_row_behind(any_database):
    with Store(any_database) as store:
        store.put_run("run", lambda _: {"tags": ["t"]})
        write_columns(store, "run", step=[1], **{f"m{i}": [1] for i in range(250)})
        store.compact()
        write_columns(store, "run", step=[2], loss=[1])
        assessor.assess_if_due(Services(Settings(), store), *store.assessments.due()[0])
        store.delete_run("run")
        store.compact()
        with store.database.reading() as connection:
            left = [
                table.name
                for table in schema.metadata.sorted_tables
                if connection.execute(table.select()).first()
            ]
        assert left == ["deleted_runs"]


def test_a_chart_of_a_long_run_decodes_no_values(any_database, monkeypatch):
    with Store(any_database) as store:
        write_columns(
            store, "run", step=range(300_000), x=[9 if step == 123_456 else 1 for step in range(300_000)]
        )
        store.compact()
        monkeypatch.delattr(tiles, "decode_values")
        with store.read("run") as view:
            rows, _ = view.kept.buckets("x", 1000)
        assert (rows.count.sum(), rows.max.max()) == (300_000, 9)


def test_many_small_flushes_leave_few_tiles(any_database):
    with Store(any_database) as store:
        for step in range(64):
            write_columns(store, "run", step=[step], x=[1])
            store.compact()
        with store.database.reading() as connection:
            assert connection.scalar(sa.select(sa.func.count()).select_from(schema.tiles)) <= 6


def test_a_full_inbox_refuses_values_until_it_is_compacted(any_database, monkeypatch):
    monkeypatch.setattr(ingest, "INBOX_LIMIT_BYTES", 1000)
    with Store(any_database) as store:
        write_columns(store, "run", step=range(100), x=range(100))
        with pytest.raises(Busy):
            write_columns(store, "run", step=[100], x=[100])
        write_columns(store, "other", step=[1], x=[1])
        store.compact()
        write_columns(store, "run", step=[101], x=[101])
        with store.read("run") as view:
            assert view.kept.points("x").step.tolist() == [*range(100), 101]


def test_a_job_has_one_holder_across_processes(any_database, start_server):
    with Store(any_database) as store:
        write_columns(store, "held", step=[1], loss=[1])
        ((key, _),) = store.assessments.due()
        with store.claim(Job.ASSESS, key) as first, store.claim(Job.ASSESS, key) as second:
            assert (first, second) == (True, False)
            start_server(any_database).handle("free").log([{"step": 1, "loss": 1}])
            while not (runs := {run.id: run for run in store.catalog.search(RunQuery())[0]})["free"].summary:
                time.sleep(0.05)
            assert runs["held"].summary is None


def test_a_run_that_cannot_be_analysed_says_so_in_the_list(tmp_path, monkeypatch):
    monkeypatch.setattr(assessor, "assess", lambda *_: 1 / 0)
    with Store(str(tmp_path / "db")) as store:
        write_columns(store, "odd", step=[1], loss=[1])
        assessor.assess_if_due(Services(Settings(), store), *store.assessments.due()[0])
        assert "could not analyse" in store.catalog.search(RunQuery())[0][0].summary
        assert not store.assessments.due()


def test_the_default_stall_follows_the_longest_pause(tmp_path):
    def stall_after():
        with store.read("run") as view:
            return view.facts.stall_after

    with Store(str(tmp_path / "db")) as store:
        store.put_run("run", lambda _: {})
        assert stall_after() == 1800
        write_columns(store, "run", step=[1, 2], time=[10, 11], loss=[1, 1])
        assert stall_after() == 300
        write_columns(store, "run", step=[3], time=[211], loss=[1])
        write_columns(store, "run", attempt=1, step=[3], time=[9000], loss=[1])
        assert stall_after() == 600
