"""What the client costs a training job, beside Trackio in the same run.

    python benchmarks/client.py

Trackio is installed into .bench/trackio on first use. Each measurement has a process of its own.
"""

import json
import os
import random
import socket
import struct
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from statistics import mean, median

TRACKIO = Path(__file__).resolve().parents[1] / ".bench" / "trackio"
NO_TELEMETRY = {
    **dict.fromkeys(("DO_NOT_TRACK", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1"),
    "GRADIO_ANALYTICS_ENABLED": "False",
}
REPEATS = 3
FLAT_OUT_STEPS = 100_000
PACED_STEPS, PACE_SECONDS = 500, 0.01


def rows(count):
    """Ten noisy float32 metrics for each step."""
    noise = random.Random(0)
    names = ["loss", *(f"metric_{i}" for i in range(9))]
    for _ in range(count):
        numbers = struct.unpack("10f", struct.pack("10f", *(noise.gauss(2, 1) for _ in names)))
        yield dict(zip(names, numbers, strict=True))


def call_times(log, data, pace=0.0):
    microseconds = []
    for step, row in enumerate(data):
        start = time.perf_counter()
        log(row, step=step)
        microseconds.append((time.perf_counter() - start) * 1e6)
        if pace:
            time.sleep(pace)
    return microseconds


def logging_costs(start_run):
    """`start_run` gives a run's `log`, and a function that returns once its values can be read."""
    log, finish = start_run("paced")
    data = list(rows(PACED_STEPS))
    background = time.process_time() - time.thread_time()
    paced = call_times(log, data, PACE_SECONDS)
    paced_background = time.process_time() - time.thread_time() - background
    finish(PACED_STEPS)

    log, finish = start_run("flat-out")
    data = list(rows(FLAT_OUT_STEPS))
    start, background = time.perf_counter(), time.process_time() - time.thread_time()
    flat_out = call_times(log, data)
    finish(FLAT_OUT_STEPS)
    seconds, background = time.perf_counter() - start, time.process_time() - time.thread_time() - background
    return {
        "log, flat out, median (µs)": median(flat_out),
        "log, flat out, worst (µs)": max(flat_out),
        "log, every 10 ms, median (µs)": median(paced),
        "log, every 10 ms, worst (µs)": max(paced),
        "background CPU a step, flat out (µs)": background / FLAT_OUT_STEPS * 1e6,
        "background CPU a step, every 10 ms (µs)": paced_background / PACED_STEPS * 1e6,
        "values a second until readable": 10 * FLAT_OUT_STEPS / seconds,
    }


def measure_stepwatch():
    import stepwatch

    def start_run(name):
        run = stepwatch.init(name, gpus=False)

        def finish(steps):
            run.finish(timeout=60)
            query = f"/api/v1/runs/{run.id}/series?metric=metric_8&points=1"
            with urllib.request.urlopen(os.environ["STEPWATCH_URL"] + query) as reply:
                assert json.load(reply)["series"][0]["count"] == steps

        return run.log, finish

    return logging_costs(start_run)


def measure_trackio():
    import trackio
    from trackio.sqlite_storage import SQLiteStorage

    def start_run(name):
        project = f"bench-{os.getpid()}"
        trackio.init(project, name, auto_log_gpu=False, auto_log_cpu=False, capture_console=False)

        def finish(steps):
            trackio.finish()
            while SQLiteStorage.get_log_count(project, name) < steps:
                time.sleep(0.02)

        return trackio.log, finish

    return logging_costs(start_run)


def measure_torch():
    import torch

    import stepwatch

    run = stepwatch.init(gpus=False)
    tensors = [
        {name: torch.tensor(x, requires_grad=True) * 1 for name, x in row.items()} for row in rows(3000)
    ]
    figures = {"log with 10 CPU tensors, median (µs)": median(call_times(run.log, tensors))}
    run.finish()

    # Two equal models take turns, so that the machine's drift hits both.
    run, inputs = stepwatch.init(gpus=False), torch.ones(4, 8)
    models = [torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1)) for _ in range(2)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0) for model in models]
    stepwatch.watch(models[1], optimizers[1], step=0)
    microseconds = [[], []]
    for _ in range(3000):
        for model, optimizer, taken in zip(models, optimizers, microseconds, strict=True):
            start = time.perf_counter()
            model(inputs).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            taken.append((time.perf_counter() - start) * 1e6)
    run.finish()
    plain, watched = (taken[200:] for taken in microseconds)
    return figures | {
        "watch, added to the median step (µs)": median(watched) - median(plain),
        "watch, added to the mean step (µs)": mean(watched) - mean(plain),
    }


IMPORT = """
import time
def megabytes(): return int(open("/proc/self/statm").read().split()[1]) * 4096 / 1e6
before, start = megabytes(), time.perf_counter()
import {0}
figures = {{"import (ms)": (time.perf_counter() - start) * 1e3, "import (MB)": megabytes() - before}}
{0}.init
figures["import and load init (ms)"] = (time.perf_counter() - start) * 1e3
figures["import and load init (MB)"] = megabytes() - before
print(__import__("json").dumps(figures))
"""


def measured(command, env, repeats=REPEATS):
    """The median of each figure that the command prints on its last line."""
    results = []
    for _ in range(repeats):
        done = subprocess.run(command, env=env, cwd=env["TRACKIO_DIR"], capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        results.append(json.loads(done.stdout.splitlines()[-1]))
    return {name: median(result[name] for result in results) for name in results[0]}


def main():
    trackio = TRACKIO / "bin" / "python"
    if not trackio.exists():
        subprocess.run([sys.executable, "-m", "venv", TRACKIO], check=True)
        subprocess.run([trackio, "-m", "pip", "install", "--quiet", "trackio"], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        env = {name: value for name, value in os.environ.items() if not name.startswith("STEPWATCH_")}
        env |= NO_TELEMETRY | {"TRACKIO_DIR": folder, "OMP_NUM_THREADS": "1"}
        env |= {"STEPWATCH_URL": f"http://127.0.0.1:{port}"}
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package is compiled.
        serve = [sys.executable, "-m", "stepwatch", "serve", "--port", str(port)]
        with subprocess.Popen(serve, cwd=folder, env=env, stdout=subprocess.PIPE) as server:
            try:
                server.stdout.readline()
                script = Path(__file__).resolve()
                ours = measured([sys.executable, script, "stepwatch"], env)
                theirs = measured([trackio, script, "trackio"], env)
                ours |= measured([sys.executable, "-c", IMPORT.format("stepwatch")], env, 9)
                theirs |= measured([trackio, "-c", IMPORT.format("trackio")], env)
                ours |= measured([sys.executable, script, "torch"], env)
            finally:
                server.terminate()
    print(f"{'':42}{'stepwatch':>12}{'Trackio':>12}{'times better':>14}")
    for name, figure in ours.items():
        peer = ""
        if name in theirs:
            ratio = figure / theirs[name] if name.startswith("values") else theirs[name] / figure
            peer = f"{theirs[name]:12,.1f}{ratio:14.1f}"
        print(f"{name:42}{figure:12,.1f}{peer}")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        measures = {"stepwatch": measure_stepwatch, "trackio": measure_trackio, "torch": measure_torch}
        print(json.dumps(measures[sys.argv[1]]()))
