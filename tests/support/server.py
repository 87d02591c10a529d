"""A real `stepwatch serve` process."""

import json
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import httpx

from tests.support import STEPWATCH, clean_environment, free_port, wait_until


def strict_json(reply):
    def refuse(word):
        raise AssertionError(f"the reply holds a bare {word}")

    assert reply.is_success, f"{reply.request.url.path} gave {reply.status_code}: {reply.text[:300]}"
    return json.loads(reply.text, parse_constant=refuse)


class RunHandle:
    def __init__(self, server, run_id):
        self.server, self.id, self.path = server, run_id, f"/api/v1/runs/{run_id}"

    def put(self, **body):
        return strict_json(self.server.http.put(self.path, content=json.dumps(body)))

    def post(self, route, body):
        content = json.dumps(body)
        while (reply := self.server.http.post(f"{self.path}/{route}", content=content)).status_code == 429:
            time.sleep(0.1)
        return strict_json(reply)

    def log(self, steps, **batch):
        return self.post("metrics", {"steps": list(steps), **batch})["accepted"]

    def get(self, route="", **query):
        return strict_json(self.server.http.get(f"{self.path}/{route}".rstrip("/"), params=query))


class Server:
    def __init__(self, db, port=None, env=None, args=(), command=STEPWATCH, **popen):
        self.db, self.port, self.env, self.args = str(db), port or free_port(), env or {}, list(args)
        self.url = f"http://127.0.0.1:{self.port}"
        token = self.env.get("STEPWATCH_TOKEN")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=False
        )
        self.process = None
        self._command, self._popen = command, popen
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")

    @property
    def log(self):
        return self._log.read_text()

    def launch(self):
        command = [*self._command, "serve", "--db", self.db, "--port", str(self.port), *self.args]
        with self._log.open("a") as log:
            environment = clean_environment(OMP_NUM_THREADS="1", **self.env)
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, **self._popen)
        return self

    def start(self):
        self.launch().wait()
        return self

    def wait(self):
        wait_until(self._answers, 90)

    def _answers(self):
        assert self.process.poll() is None, f"the server exited:\n{self.log}"
        try:
            return self.http.get("/healthz").status_code == 200
        except httpx.TransportError:
            return False

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def close(self):
        self.http.close()
        if self.process and self.process.poll() is None:
            try:
                self.stop()
            finally:
                self.kill()
        self._folder.cleanup()

    def handle(self, run_id=None):
        """For a run that need not exist yet."""
        return RunHandle(self, run_id or f"test-{uuid.uuid4().hex[:12]}")

    def run(self, **body):
        run = self.handle()
        run.put(**body)
        return run
