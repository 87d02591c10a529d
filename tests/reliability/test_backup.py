import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support import STEPWATCH, clean_environment


def backup(*arguments):
    return subprocess.run(
        [*STEPWATCH, "backup", *arguments], env=clean_environment(), capture_output=True, text=True
    )


def test_a_copy_of_a_live_database_restores_whole(start_server, tmp_path):
    live, done = start_server(), threading.Event()
    run = live.run(name="kept")

    def log(number):
        run.log({"step": step, "a": step, "b": -step} for step in range(number * 100, number * 100 + 100))

    def keep_writing():
        for number in range(1, 2000):
            if done.wait(0.005):
                return
            log(number)

    log(0)
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(keep_writing)
        copied = backup(tmp_path / "copy.db", "--db", live.db)
        done.set()
        writer.result()
    assert copied.returncode == 0, copied.stderr
    restored = start_server(tmp_path / "copy.db").handle(run.id)
    a, b = (restored.get("values", metric=name, limit=1_000_000)["value"] for name in "ab")
    assert (a, len(a) % 100, restored.get()["name"]) == (list(range(len(b))), 0, "kept")
    assert len(a) > 100
    assert restored.log([{"step": 10**6, "a": 1}]) == 1


def test_it_overwrites_nothing_and_says_what_is_wrong(server, tmp_path):
    (tmp_path / "old").write_text("old")
    cases = [
        ((tmp_path / "old", "--db", server.db), "exists already"),
        ((tmp_path / "new", "--db", tmp_path / "absent"), "no database"),
        ((tmp_path / "new", "--db", tmp_path / "old"), "Cannot copy"),
        ((tmp_path / "no" / "folder", "--db", server.db), "No such file"),
        ((tmp_path / "new", "--db", "postgresql://127.0.0.1/runs"), "pg_dump"),
    ]
    for arguments, words in cases:
        done = backup(*arguments)
        assert (done.returncode, words in done.stderr) == (1, True), done.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_pg_dump_restores_whole(postgres, start_server, tmp_path):
    live, empty = start_server(postgres.new_database()), postgres.new_database()
    run = live.run()
    run.log({"step": step, "loss": step / 7} for step in range(500))
    subprocess.run(
        [postgres.programs / "pg_dump", "--format=custom", "-f", tmp_path / "dump", live.db], check=True
    )
    subprocess.run(
        [postgres.programs / "pg_restore", "--no-owner", "-d", empty, tmp_path / "dump"], check=True
    )
    restored = start_server(empty).handle(run.id)
    restored.log([{"step": 500, "loss": 500 / 7}])
    assert restored.get("values", metric="loss")["value"] == [step / 7 for step in range(501)]
