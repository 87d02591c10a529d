import threading
from concurrent.futures import ThreadPoolExecutor

import httpx

STEPS, BATCHES = 1000, 25


def batch(rank, number):
    steps = list(range(number * STEPS, (number + 1) * STEPS))
    return {"rank": rank, "columns": {"step": steps, "loss": [step + rank / 16 for step in steps]}}


def check_exact(run, ranks):
    expected = [step + rank / 16 for step in range(STEPS * BATCHES) for rank in range(ranks)]
    assert run.get("values", metric="loss", limit=1_000_000)["value"] == expected


def test_eight_writers_two_readers_and_a_deletion_meet_no_lock_error(any_server):
    run, doomed, done = any_server.run(), any_server.run(), threading.Event()
    doomed.post("metrics", [batch(rank, number) for rank in range(8) for number in range(BATCHES)])

    def write(rank):
        for number in range(BATCHES):
            assert run.post("metrics", batch(rank, number)) == {"accepted": STEPS}
            if (rank, number) == (0, BATCHES // 2):
                assert any_server.http.delete(doomed.path).status_code == 200

    def read():
        counts = [0]
        while not done.is_set():
            counts.append(run.get("series", metric="loss")["series"][0]["count"])
            run.get("analytics")
        return counts

    with ThreadPoolExecutor(10) as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            list(pool.map(write, range(8)))
        finally:
            done.set()
    for counts in (reader.result() for reader in readers):
        assert counts == sorted(counts)
        assert all(count % STEPS == 0 for count in counts), "a reader saw half of a batch"
    check_exact(run, 8)
    assert any_server.http.get(doomed.path).status_code == 404


def test_two_servers_take_interleaved_batches_while_one_is_killed(postgres, start_server):
    database = postgres.new_database()
    servers = [start_server(database) for _ in range(2)]
    runs, failures = [server.handle("shared") for server in servers], []

    def write(rank):
        for number in range(BATCHES):
            if (rank, number) == (0, BATCHES * 2 // 3):
                servers[1].kill()
            try:
                runs[(rank + number) % 2].post("metrics", batch(rank, number))
            except httpx.TransportError as error:  # As a balancer would: on to the other one.
                failures.append(error)
                runs[0].post("metrics", batch(rank, number))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(8)))
    assert failures
    check_exact(runs[0], 8)
    assert "Traceback" not in servers[0].log + servers[1].log
