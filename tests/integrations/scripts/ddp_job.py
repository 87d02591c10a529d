"""Two-rank DDP with planted faults. Each scenario is a run, whose id is PREFIX-scenario.

torchrun --standalone --nproc-per-node 2 ddp_job.py PREFIX phases|faults
"""

import contextlib
import copy
import io
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import stepwatch

PHASES = ("none", "data", "forward", "backward", "update")
STEPS_PER_PHASE = 11
delays = {}


def delay(phase):
    if phase in delays:
        time.sleep(delays[phase])


class Delay(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        delay("forward")
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        delay("backward")
        return gradient


class Net(nn.Module):
    def __init__(self, batch_norm):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8) if batch_norm else nn.Identity())
        self.last = nn.Sequential(nn.Dropout(0.1), nn.Linear(8, 1))

    def forward(self, inputs):
        return self.last(Delay.apply(self.first(inputs)))


class Sgd(torch.optim.SGD):
    def step(self):
        delay("update")
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 0.01 * parameter.grad


def train(name, steps, plant, batch_norm=False, accumulation=1, all_reduce=False, wrap=None, **settings):
    """`plant(step)` sets the delays, and may return a factor for the inputs. No name, no stepwatch."""
    torch.manual_seed(dist.get_rank())
    model = (wrap or DistributedDataParallel)(Net(batch_norm))
    optimizer = Sgd(model.parameters())
    run = stepwatch.init(id=f"{sys.argv[1]}-{name}", **settings) if name else stepwatch.Run()
    if name:
        stepwatch.watch(model, optimizer)
    for step in range(steps):
        delays.clear()
        factor = plant(step) or 1
        for remaining in reversed(range(accumulation)):
            delay("data")
            inputs = torch.randn(16, 8) * factor
            with model.no_sync() if remaining else contextlib.nullcontext():
                loss = (model(inputs) - inputs[:, :1]).square().mean()
                if all_reduce:
                    dist.all_reduce(loss.detach().clone())
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.log({"loss": loss}, step)
    if name and wrap is None:
        torch.save(copy.deepcopy(model), saved := io.BytesIO())
        assert b"stepwatch" not in saved.getvalue()
    run.finish(timeout=60)
    return model.state_dict()


def each_phase(slow_rank, accumulation=1):
    def plant(step):
        if dist.get_rank() == slow_rank:
            phase = PHASES[step // STEPS_PER_PHASE]
            delays[phase] = 0.05 if phase == "update" else 0.05 / accumulation

    return plant


def phases():
    steps = len(PHASES) * STEPS_PER_PHASE
    train("plain", steps, each_phase(1))
    train("batch_norm", steps, each_phase(0), batch_norm=True)  # Buffers come from rank 0.
    train("all_reduce", steps, each_phase(1), all_reduce=True)
    watched = train("accumulation", steps, each_phase(1, 2), batch_norm=True, accumulation=2)
    unwatched = train(None, steps, lambda step: None, batch_norm=True, accumulation=2)
    assert all(torch.equal(watched[name], unwatched[name]) for name in unwatched)

    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (2,))
    train("fsdp", 2 * STEPS_PER_PHASE, each_phase(1), wrap=lambda net: fully_shard(net, mesh=mesh))
    compiled = lambda net: torch.compile(DistributedDataParallel(net), backend="eager")  # noqa: E731
    train("compiled", 2 * STEPS_PER_PHASE, each_phase(0), batch_norm=True, wrap=compiled)


def faults():
    def slow(phase, rank):
        def plant(step):
            delays["forward"] = 0.01
            if dist.get_rank() == rank and step >= 20:
                delays[phase] = 0.03

        return plant

    def hang(step):
        delays["forward"] = 0.01
        while dist.get_rank() == 1 and step == 30 and not os.path.exists("released"):
            time.sleep(0.05)

    train("slow_backward", 90, slow("backward", 1))
    train("slow_loader", 90, slow("data", 0))
    train("nan", 60, lambda step: float("nan") if dist.get_rank() == 1 and step == 40 else None)
    train("hang", 40, hang, plan={"stall_after": 8})


if __name__ == "__main__":
    dist.init_process_group("gloo")
    {"phases": phases, "faults": faults}[sys.argv[2]]()
    dist.destroy_process_group()
