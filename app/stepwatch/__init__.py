"""stepwatch: a live dashboard for training jobs.

run = stepwatch.init(name="baseline", plan={"total_steps": 1000})
stepwatch.watch(model, optimizer)  # PyTorch: times each phase of a step
run.log({"loss": loss}, step=step)
run.finish()
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["AsyncConfig", "DistributedConfig", "Reader", "Run", "TrainingConfig", "init", "watch"]

if TYPE_CHECKING:
    from stepwatch.client.configs import AsyncConfig, DistributedConfig, TrainingConfig
    from stepwatch.client.run import Run
    from stepwatch.client.start import init
    from stepwatch.integrations import watch
    from stepwatch.reader import Reader
else:
    # Loaded on first use: the server and a job's data workers import this package and need none of it.
    _HOMES = {"Reader": "reader", "Run": "client.run", "init": "client.start", "watch": "integrations"}

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'stepwatch' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"stepwatch.{_HOMES.get(name, 'client.configs')}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
