"""Installed outside the checkout, with only the dependencies that the wheel declares."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT, clean_environment


@pytest.mark.timeout(900)
def test_the_wheel_serves_pages_and_runs_the_demo(start_server, tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=clean_environment(), capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]

    run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", ROOT)
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    (wheel,) = (tmp_path / "dist").iterdir()
    pip = sys.executable, "-m", "pip", "--python", "env"
    run(*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", wheel)

    program = tmp_path / "env/bin/stepwatch"
    server = start_server(command=[program], cwd=tmp_path)
    run(program, "demo", "--url", server.url, "--steps", "60", "--step-time", "0.01")
    (demo,) = server.http.get("/api/v1/runs").json()["runs"]
    assert (demo["status"], len(server.handle(demo["id"]).get("ranks")["ranks"])) == ("finished", 4)
    for path in ("/", f"/runs/{demo['id']}", "/docs"):
        assets = re.findall(r'(?:src|href)="(/static[^"]+)"', server.http.get(path).raise_for_status().text)
        assert assets
        assert [asset for asset in assets if server.http.get(asset).status_code != 200] == []
    run(program, "report", demo["id"], "--url", server.url)
    run(program, "export", demo["id"], "--format", "parquet", "--url", server.url)
