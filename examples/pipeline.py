"""A model split into two pipeline stages, timed by hand with `run.phase`.

torchrun --standalone --nproc-per-node 2 examples/pipeline.py
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn

import stepwatch

MICRO_BATCH_SIZE, WIDTH = 32, 256


def first_stage(run, layers, batches):
    outputs, sends = [], []
    for inputs, _ in batches:
        with run.phase("forward"):
            outputs.append(layers(inputs))
        sends.append(dist.isend(outputs[-1].detach(), dst=1))
    for output, send in zip(outputs, sends, strict=True):
        gradient = torch.empty_like(output)
        with run.phase("wait"):
            send.wait()
            dist.recv(gradient, src=1)
        with run.phase("backward"):
            output.backward(gradient)
    return {}


def last_stage(run, layers, batches):
    total, sends = 0, []
    for _, labels in batches:
        received = torch.empty(MICRO_BATCH_SIZE, WIDTH)
        with run.phase("wait"):
            dist.recv(received, src=0)
        with run.phase("forward"):
            loss = nn.functional.cross_entropy(layers(received.requires_grad_()), labels) / len(batches)
        with run.phase("backward"):
            loss.backward()
        sends.append(dist.isend(received.grad, dst=0))
        total += loss.detach()
    with run.phase("wait"):
        for send in sends:
            send.wait()
    return {"loss": total}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps

    dist.init_process_group("gloo")
    training = stepwatch.TrainingConfig().with_seed(1)
    layout = stepwatch.DistributedConfig.from_env(strategy="PipelineParallel", grad_accumulation_steps=4)
    if layout.num_workers != 2:
        parser.error("start two workers, one for each stage")
    stage = layout.rank

    torch.manual_seed(training.seed)  # Both stages then draw the same batches.
    teacher = torch.randn(32, 10)
    layers = [
        nn.Sequential(nn.Linear(32, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()),
        nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 10)),
    ][stage]
    optimizer = torch.optim.Adam(layers.parameters(), lr=1e-3)

    plan = {"total_steps": steps, "batch_size": MICRO_BATCH_SIZE}
    with stepwatch.init("pipeline", plan=plan, training=training, distributed=layout, stage=stage) as run:
        for step in range(steps):
            with run.phase("data"):
                inputs = torch.randn(layout.grad_accumulation_steps, MICRO_BATCH_SIZE, 32)
                batches = list(zip(inputs, (inputs @ teacher).argmax(-1), strict=True))
            metrics = (first_stage, last_stage)[stage](run, layers, batches)
            with run.phase("update"):
                optimizer.step()
                optimizer.zero_grad()
            run.log({**metrics, "samples": len(batches) * MICRO_BATCH_SIZE}, step=step)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
