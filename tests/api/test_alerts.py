import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import wait_until


@pytest.fixture
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = hook.status
            (hook.delivered if status == 200 else hook.refused).append(message)
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hook:
        hook.status, hook.delivered, hook.refused = 200, [], []
        hook.env = {"STEPWATCH_WEBHOOK_URL": f"http://127.0.0.1:{hook.server_port}/s3cret"}
        threading.Thread(target=hook.serve_forever, daemon=True).start()
        yield hook
        hook.shutdown()


def steps(numbers, loss=None):
    return [{"step": i, "time": 1000 + i, "loss": 3 - i / 1000 if loss is None else loss} for i in numbers]


def test_each_change_is_sent_once_by_two_servers_and_across_a_restart(any_database, start_server, webhook):
    first, second = (start_server(any_database, env=webhook.env) for _ in range(2))
    run = first.run(name="<!channel> & co")
    run.log(steps(range(100)) + steps(range(100, 110), "NaN"))
    wait_until(lambda: second.handle(run.id).get("findings") and webhook.delivered)
    run.log(steps(range(90, 400)), attempt=1)
    wait_until(lambda: len(webhook.delivered) >= 2)
    second.stop()
    first.stop()
    first.start()
    run.post("finish", {"status": "finished"})
    wait_until(lambda: webhook.delivered[-1]["event"] == "run_ended")

    opened, cleared, _ = webhook.delivered
    assert (opened["event"], opened["finding"]["kind"]) == ("finding_opened", "non_finite")
    assert (cleared["event"], cleared["finding"]["id"]) == ("finding_cleared", opened["finding"]["id"])
    assert len({message["event_id"] for message in webhook.delivered}) == 3
    assert opened["text"].startswith("Critical: &lt;!channel&gt; &amp; co.")
    assert opened["text"].endswith(f"/runs/{run.id}")


def test_an_alert_is_retried_with_the_same_id_until_it_is_delivered(start_server, webhook):
    webhook.status = 500
    server = start_server(env=webhook.env)
    server.run().post("finish", {"status": "failed", "error": "out of memory"})
    wait_until(lambda: len(webhook.refused) >= 2)
    server.kill()
    webhook.status = 200
    server.start()
    (delivered,) = wait_until(lambda: webhook.delivered)
    assert {message["event_id"] for message in webhook.refused} == {delivered["event_id"]}
    assert ("status 500" in server.log, "s3cret" in server.log) == (True, False)


def test_a_hang_is_sent_with_no_viewer_and_an_old_log_is_not(start_server, webhook):
    server = start_server(env=webhook.env)
    old = server.run()
    old.post("finish", {"status": "imported"})
    old.log(steps(range(100), "NaN"))
    server.run().post("finish", {"status": "finished", "time": None})
    run = server.run(plan={"stall_after": 3})
    run.log(steps(range(50)))
    wait_until(
        lambda: run.post("heartbeat", {"step": 50, "phase": "data", "phase_age": 9}) and webhook.delivered
    )
    assert [(m["run"]["id"], m["finding"]["kind"]) for m in webhook.delivered] == [(run.id, "stalled")]
