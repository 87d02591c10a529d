"""Asynchronous SGD with a parameter server, in NumPy. It honours all six fields of AsyncConfig.

python examples/async_sgd.py
"""

import argparse
import multiprocessing
import time
from multiprocessing.connection import wait

import numpy as np

import stepwatch

WORKERS, FEATURES, BATCH_SIZE, LEARNING_RATE = 3, 50, 32, 0.02
SECONDS_PER_BATCH = (0.002, 0.003, 0.006)  # Unequal machines, which is what makes updates stale.


def serve(config, pipes):
    """Applies updates as they come. Returns what each one's learning rate was scaled by; None if skipped."""
    weights, version, scales = np.zeros(FEATURES), 0, []
    while pipes:
        for pipe in wait(pipes):
            if (message := pipe.recv()) is None:
                pipes.remove(pipe)
                continue
            gradient, read_at = message
            staleness = version - read_at
            if config.should_skip(staleness):  # bounded_staleness, max_staleness
                scales.append(None)
            else:
                scales.append(config.lr_scale(staleness))  # staleness_penalty
                weights = weights - LEARNING_RATE * scales[-1] * gradient
                version += 1
            pipe.send((weights, version, staleness))
    return scales


def work(config, rank, run_id, steps, pipe, everyone):
    truth = np.random.default_rng(0).normal(size=FEATURES)
    random = np.random.default_rng(1 + rank)
    weights, version = np.zeros(FEATURES), 0
    settings = {"id": run_id, "rank": rank, "world_size": WORKERS, "plan": {"total_steps": steps}}
    with stepwatch.init("async-sgd", async_sgd=config, **settings) as run:
        everyone.wait()
        for step in range(steps):
            total = np.zeros(FEATURES)
            for _ in range(config.async_frequency):  # Local batches for each exchange with the server.
                inputs = random.normal(size=(BATCH_SIZE, FEATURES))
                with run.phase("forward"):
                    errors = inputs @ (weights - truth) + random.normal(0, 0.5, BATCH_SIZE)
                with run.phase("backward"):
                    gradient = inputs.T @ errors / BATCH_SIZE
                    time.sleep(SECONDS_PER_BATCH[rank] * random.uniform(0.5, 1.5))
                weights = weights - LEARNING_RATE * gradient
                total += gradient
            with run.phase("gradient_sync"):
                pipe.send((total, version))
                fresh, version, staleness = pipe.recv()
            with run.phase("update"):
                own_share = config.mixing_ratio if config.parameter_mixing else 0
                weights = own_share * weights + (1 - own_share) * fresh
            samples = BATCH_SIZE * config.async_frequency
            run.log({"loss": np.mean(errors**2) / 2, "staleness": staleness, "samples": samples}, step=step)
        pipe.send(None)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=2000, help="exchanges for each worker")
    parser.add_argument("--run", default=f"async-sgd-{time.time_ns() // 1000}", help="the run's id")
    args = parser.parse_args()

    config = stepwatch.AsyncConfig(
        max_staleness=5,
        staleness_penalty=0.8,
        bounded_staleness=True,
        async_frequency=2,
        parameter_mixing=True,
        mixing_ratio=0.25,
    )
    context = multiprocessing.get_context("spawn")
    everyone = context.Barrier(WORKERS)
    ours, theirs = zip(*(context.Pipe() for _ in range(WORKERS)), strict=True)
    for rank, pipe in enumerate(theirs):
        context.Process(target=work, args=(config, rank, args.run, args.steps, pipe, everyone)).start()
        pipe.close()
    scales = serve(config, list(ours))
    skipped = scales.count(None) / len(scales)
    print(f"skipped share {skipped}, learning-rate scale {sum(filter(None, scales)) / len(scales)}")


if __name__ == "__main__":
    main()
