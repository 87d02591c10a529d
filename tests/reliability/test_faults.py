import itertools
import os
import random
import resource
import socket
import sys
from contextlib import closing

import psutil
import pytest

from tests.support import wait_until
from tests.support.postgres import Postgres


def noise(number, steps=2000):
    rng = random.Random(number)
    numbers = range(number * steps, (number + 1) * steps)
    return {"columns": {"step": list(numbers), "x": [rng.random() for _ in numbers]}}


@pytest.mark.skipif(sys.platform != "linux", reason="it sets another process's limits")
def test_a_full_disk_gives_503_and_the_server_recovers_by_itself(start_server):
    server = start_server()
    run, process = server.run(), psutil.Process(server.process.pid)
    unlimited = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (os.path.getsize(f"{server.db}-wal") + 400_000, unlimited[1]))
    for accepted in range(1000):
        if (reply := server.http.post(f"{run.path}/metrics", json=noise(accepted))).status_code != 200:
            break
    assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
    assert run.get("series", metric="x")["series"][0]["count"] == accepted * 2000 > 0
    assert run.get("findings")["verdict"]
    process.rlimit(resource.RLIMIT_FSIZE, unlimited)
    run.post("metrics", noise(accepted))
    expected = [value for number in range(accepted + 1) for value in noise(number)["columns"]["x"]]
    assert run.get("values", metric="x", limit=1_000_000)["value"] == expected
    assert (server.log.count("not available"), "Traceback" in server.log) == (1, False)


@pytest.mark.usefixtures("postgres")
def test_postgresql_restarting_gives_503_and_the_server_recovers_by_itself(start_server):
    with closing(Postgres()) as own:
        server = start_server(own.new_database())
        run = server.run()
        run.log([{"step": 0, "loss": 1}])
        own.stop()
        replies = [server.http.get("/healthz"), server.http.get(run.path), server.http.put(run.path)]
        replies.append(server.http.post(f"{run.path}/metrics", json={"steps": [{"step": 1, "loss": 9}]}))
        own.start()
        assert [(reply.status_code, reply.headers["Retry-After"]) for reply in replies] == [(503, "1")] * 4
        run.log([{"step": 2, "loss": 3}])
        assert run.get("values", metric="loss")["value"] == [1, 3]
        wait_until(
            lambda: (server.http.get("/api/v1/runs").json()["runs"][0]["summary"] or {}).get("loss") == 3
        )
        assert (server.stop(), "Traceback" in server.log) == (0, False)


def test_sigterm_answers_the_request_in_flight_and_exits(start_server):
    server = start_server()
    run, body = server.run(), b'{"steps": [{"step": 1, "loss": 2}]}'
    head = f"POST {run.path}/metrics HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert b" 100 " in connection.recv(100)
        server.process.terminate()
        wait_until(lambda: not _answers(server))
        connection.sendall(body)
        assert connection.recv(100).startswith(b"HTTP/1.1 200")
    assert server.process.wait(30) == 0
    server.start()
    assert run.get("values", metric="loss")["value"] == [2]


def _answers(server):
    try:
        return server.http.get("/healthz", timeout=1)
    except Exception:
        return None


def test_two_servers_starting_at_once_migrate_once(any_database, start_server):
    servers = [start_server(any_database, wait=False) for _ in range(2)]
    for server in servers:
        server.wait()
    assert sum(server.log.count("Migrated") for server in servers) == 1
    for server, step in zip(servers, itertools.count()):
        server.handle("shared").log([{"step": step, "loss": 1}])
    assert servers[0].handle("shared").get("values", metric="loss")["step"] == [0, 1]
