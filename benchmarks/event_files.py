"""Importing event files, beside TensorBoard's own reader in the same run.

    python benchmarks/event_files.py [--steps 30000]

PyTorch's SummaryWriter writes ten scalars a step, in each of its two styles. The import is the whole command:
start-up, checksums, a durable database and the verdict. TensorBoard's time is only `EventAccumulator.Reload`,
its Python reader, with no sampling. Every stored value is then compared with TensorBoard's.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from torch.utils.tensorboard import SummaryWriter

from stepwatch.store import Store

TAGS = ["loss", *(f"train/metric_{i}" for i in range(9))]


def write(folder, steps, new_style):
    noise = random.Random(0)
    with SummaryWriter(folder, max_queue=10_000) as writer:
        for step in range(steps):
            for tag in TAGS:
                writer.add_scalar(tag, noise.gauss(2, 1), step, new_style=new_style)


def timed(work):
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def differences(database, accumulator, steps):
    count = 0
    with Store(str(database)) as store, store.read("bench") as view:
        for tag in TAGS:
            ours = view.kept.points(tag, 0, steps)
            theirs = {
                (each.step, make_ndarray(each.tensor_proto).item()) for each in accumulator.Tensors(tag)
            }
            assert len(theirs) == steps
            count += len(theirs ^ set(zip(ours.step.tolist(), ours.value.tolist(), strict=True)))
    return count


def measure(scratch, steps, repeats, new_style):
    logs, ours, theirs = scratch / "logs", [], []
    write(logs, steps, new_style)
    for repeat in range(repeats):
        database = scratch / f"{repeat}.db"
        command = [sys.executable, "-m", "stepwatch", "import", logs, "--run", "bench", "--db", database]
        ours.append(timed(lambda: subprocess.run(command, check=True, capture_output=True))[0])  # noqa: B023
        seconds, accumulator = timed(EventAccumulator(str(logs), {"tensors": 0}).Reload)
        theirs.append(seconds)
    return {
        "style": "tensor" if new_style else "simple_value",
        "values": steps * len(TAGS),
        "import_seconds": round(median(ours), 2),
        "tensorboard_seconds": round(median(theirs), 2),
        "times_faster": round(median(theirs) / median(ours), 1),
        "differences": differences(database, accumulator, steps),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for new_style in (False, True):
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps(measure(Path(scratch), args.steps, args.repeats, new_style)), flush=True)


if __name__ == "__main__":
    main()
