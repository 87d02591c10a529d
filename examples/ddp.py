"""Data-parallel training with a seed, clipping, accumulation and top-k gradient compression.

torchrun --standalone --nproc-per-node 2 examples/ddp.py
"""

import argparse
import contextlib
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import stepwatch

BATCH_SIZE = 64


class TopK:
    """Sends only the largest gradient entries. The rest is added to the next step's (error feedback)."""

    def __init__(self, ratio):
        self.ratio = ratio
        self.unsent = {}  # By parameter, since DDP rearranges its buckets after the first step.
        self.bytes = self.bytes_sent = 0

    def exchange(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        gradient, parameters = bucket.buffer(), bucket.parameters()
        for parameter, part in zip(parameters, bucket.gradients(), strict=True):
            part += self.unsent.get(parameter, 0)
        places = gradient.abs().topk(max(1, round(self.ratio * len(gradient))), sorted=False).indices
        message = torch.stack([places.int(), gradient[places].view(torch.int32)])
        gradient[places] = 0
        self.unsent.update((p, part.clone()) for p, part in zip(parameters, bucket.gradients(), strict=True))
        self.bytes += gradient.nbytes
        self.bytes_sent += message.nbytes  # A place for each value, so twice the ratio.

        messages = [torch.empty_like(message) for _ in range(dist.get_world_size())]

        def average(_):
            gradient.zero_()
            for their_places, their_values in messages:
                gradient.index_add_(0, their_places, their_values.view(torch.float32))
            return gradient.div_(len(messages))

        return dist.all_gather(messages, message, async_op=True).get_future().then(average)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=3000)
    steps = parser.parse_args().steps

    dist.init_process_group("gloo")
    training = (
        stepwatch.TrainingConfig().with_seed(1).with_gradient_clipping(1.0).with_compression_ratio(0.05)
    )
    layout = stepwatch.DistributedConfig.from_env(grad_accumulation_steps=2, compress_gradients=True)
    run = stepwatch.init("ddp", plan={"total_steps": steps}, training=training, distributed=layout)

    torch.manual_seed(training.seed)
    teacher = torch.randn(32, 10)
    model = DistributedDataParallel(
        nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    )
    compressor = TopK(training.default_compression_ratio)
    if layout.compress_gradients:
        model.register_comm_hook(compressor, TopK.exchange)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    stepwatch.watch(model, optimizer)

    data = torch.Generator().manual_seed(training.seed + 1 + layout.rank)
    for step in range(steps):
        step_loss = 0
        for remaining in reversed(range(layout.grad_accumulation_steps)):
            inputs = torch.randn(BATCH_SIZE, 32, generator=data)
            with model.no_sync() if remaining else contextlib.nullcontext():
                loss = nn.functional.cross_entropy(model(inputs), (inputs @ teacher).argmax(1))
                (loss / layout.grad_accumulation_steps).backward()
            step_loss += loss.detach() / layout.grad_accumulation_steps
        norm = nn.utils.clip_grad_norm_(model.parameters(), training.gradient_clipping)
        optimizer.step()
        optimizer.zero_grad()
        sizes = {"gradient_bytes": compressor.bytes, "gradient_bytes_sent": compressor.bytes_sent}
        run.log({"loss": step_loss, "grad_norm": norm, **sizes}, step=step)
        compressor.bytes = compressor.bytes_sent = 0
        if step == 0:
            start = time.perf_counter()

    samples = (steps - 1) * BATCH_SIZE * layout.grad_accumulation_steps * layout.num_workers
    if layout.rank == 0:
        print(f"run {run.id}: {samples / (time.perf_counter() - start):.0f} samples/s by this script's clock")
    run.finish()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
