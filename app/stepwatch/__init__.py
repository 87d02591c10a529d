"""stepwatch: a live dashboard for training jobs.

run = stepwatch.init(name="baseline", plan={"total_steps": 1000})
stepwatch.watch(model, optimizer)  # PyTorch: times each phase of a step
run.log({"loss": loss}, step=step)
run.finish()
"""

from stepwatch.client.configs import AsyncConfig, DistributedConfig, TrainingConfig
from stepwatch.client.run import Run
from stepwatch.client.start import init
from stepwatch.integrations import watch

__all__ = ["AsyncConfig", "DistributedConfig", "Run", "TrainingConfig", "init", "watch"]
