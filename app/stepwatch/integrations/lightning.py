"""`Trainer(logger=StepwatchLogger())` for Lightning."""

import math
import sys
from collections.abc import Mapping
from typing import Any

from stepwatch.client.run import Run
from stepwatch.client.session import Session
from stepwatch.integrations.framework import FrameworkRun, harmless
from stepwatch.integrations.pytorch.numbering import FrameworkNumbering
from stepwatch.integrations.pytorch.steps import TorchSteps
from stepwatch.integrations.pytorch.tensors import batch_size

# The two distributions have separate classes: use the one that the job does.
if "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules:
    from pytorch_lightning import Callback
    from pytorch_lightning.loggers import Logger
else:
    from lightning.pytorch import Callback
    from lightning.pytorch.loggers import Logger

__all__ = ["StepwatchLogger"]


class StepwatchLogger(Logger):  # type: ignore[misc]
    """Reports `self.log` values and, from every rank, each step's loss, samples and phase times.

    Takes the arguments of `stepwatch.init`, and fills in the plan from the trainer.
    """

    def __init__(self, name: str | None = None, **settings: Any) -> None:
        super().__init__()
        self._run = FrameworkRun({"name": name, **settings})

    @property
    def name(self) -> str:
        return "stepwatch"

    @property
    def version(self) -> str | None:
        return self._run.id

    @property
    def experiment(self) -> Run:
        """The `stepwatch.Run`. Lightning asks for it on every rank once they have met, which starts it."""
        return self._run.run()

    @harmless
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        self._run.run().update(params=params)

    @harmless
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        session = self._run.session()
        if session is not None and isinstance(session.timer, TorchSteps):  # The callback's is fractional.
            metrics = {name: value for name, value in metrics.items() if name != "epoch"}
        Run(session).log(metrics, step)

    @harmless
    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """The one call in which a logger meets the trainer."""
        others = [callback for callback in model.trainer.callbacks if not isinstance(callback, _StepCallback)]
        model.trainer.callbacks = [_StepCallback(self._run), *others]

    @harmless
    def finalize(self, status: str) -> None:
        # A failure is reported by the callback, which has the traceback.
        if status == "success":
            self._run.finish()


class _StepCallback(Callback):  # type: ignore[misc]
    def __init__(self, run: FrameworkRun) -> None:
        self._run = run
        self._steps: TorchSteps | None = None
        self._losses: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return {"_run": self._run, "_steps": None, "_losses": []}

    @harmless
    def on_train_start(self, trainer: Any, module: Any) -> None:
        if (session := self._run.session()) is not None:
            loop = trainer.fit_loop.epoch_loop  # Its count is the step that Lightning gives to loggers.
            self._steps = TorchSteps(
                session, module, FrameworkNumbering(session, lambda: loop._batches_that_stepped)
            )
            _describe(session, trainer)

    @harmless
    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if self._steps is not None and self._steps.active:
            self._steps.begin_forward(batch_size(batch))

    @harmless
    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        if self._steps is not None and self._steps.active:
            self._steps.expect_backward(loss)

    @harmless
    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        if self._steps is not None and self._steps.active:
            self._steps.begin_update()

    @harmless
    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if self._steps is None or not self._steps.active:
            return
        loss: Any = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if hasattr(loss, "detach"):
            self._losses.append(loss.detach())
        if trainer.fit_loop._should_accumulate():
            return
        self._steps.end_step()
        values = {"epoch": trainer.current_epoch + (index + 1) / trainer.num_training_batches}
        if self._losses:  # Lightning has divided each by the number of batches that it accumulates.
            values["loss"] = sum(self._losses) * (trainer.accumulate_grad_batches / len(self._losses))
        if trainer.optimizers:
            values["lr"] = trainer.optimizers[0].param_groups[0].get("lr")
        self._losses = []
        self._run.run().log(values)

    @harmless
    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._pause("evaluation", trainer)

    @harmless
    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if self._steps is not None and self._steps.active:
            self._steps.end_pause()

    @harmless
    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: Any) -> None:
        self._pause("checkpoint", trainer)  # It lasts until the next batch: no hook follows the write.

    @harmless
    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._run.fail(exception)

    def _pause(self, phase: str, trainer: Any) -> None:
        if self._steps is not None and self._steps.active:
            self._steps.begin_pause(phase)
            if trainer.is_global_zero:
                self._steps.session.event(phase, "")


def _describe(session: Session, trainer: Any) -> None:
    total, batches = trainer.estimated_stepping_batches, trainer.num_training_batches
    accumulation = trainer.accumulate_grad_batches
    if trainer.max_steps > 0 and len(trainer.optimizers) > 1:
        total = 0  # `max_steps` then counts each optimizer's steps, and logged steps do not.
    clips_by_norm = str(getattr(trainer.gradient_clip_algorithm, "value", "norm")) == "norm"
    precision = str(trainer.precision)
    session.fill_in(
        plan={
            "total_steps": int(total) if 0 < total < math.inf else None,
            "total_epochs": trainer.max_epochs if trainer.max_steps < 0 < (trainer.max_epochs or 0) else None,
            "steps_per_epoch": math.ceil(batches / accumulation) if 0 < batches < math.inf else None,
            "precision": "bf16" if "bf16" in precision else "fp16" if "16" in precision else None,
        },
        training={"gradient_clipping": (trainer.gradient_clip_val or None) if clips_by_norm else None},
        distributed={"num_workers": trainer.world_size, "grad_accumulation_steps": accumulation},
    )
