"""`Trainer(callbacks=[StepwatchCallback()])` for Hugging Face Transformers."""

from typing import Any

from transformers import TrainerCallback

from stepwatch.client.session import Session
from stepwatch.integrations.framework import FrameworkRun, harmless
from stepwatch.integrations.pytorch.hooks import attach
from stepwatch.integrations.pytorch.numbering import FrameworkNumbering
from stepwatch.integrations.pytorch.steps import TorchSteps

__all__ = ["StepwatchCallback"]

_RENAMED = {"learning_rate": "lr"}


class StepwatchCallback(TrainerCallback):  # type: ignore[misc]
    """Reports what the Trainer logs and, from every rank, each step's samples, tokens and phase times.

    Takes the arguments of `stepwatch.init`, and fills in the plan from the Trainer.
    """

    def __init__(self, name: str | None = None, **settings: Any) -> None:
        self._run = FrameworkRun({"name": name, **settings})
        self._steps: TorchSteps | None = None
        self._trained = False

    @property
    def run_id(self) -> str | None:
        return self._run.id

    @harmless
    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._trained:  # Another `train()`, as in a hyperparameter search, counts steps afresh.
            self._run = FrameworkRun(self._run.settings)
        self._trained = True
        if self._run.settings["name"] is None and args.run_name not in (None, args.output_dir):
            self._run.settings["name"] = args.run_name
        if (session := self._run.session()) is None:
            return
        _describe(session, args, state)
        if self._run.settings.get("params") is None:
            self._run.run().update(params=args.to_dict())
        numbering = FrameworkNumbering(session, lambda: state.global_step + 1)
        self._steps = attach(session, parts["model"], [parts["optimizer"]], numbering)

    @harmless
    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._steps is not None and self._steps.active and self._steps.in_step:
            self._steps.end_step()  # The update was skipped.
        self._run.log({"epoch": state.epoch}, state.global_step)
        self._pause_for_checkpoint(control.should_save and not control.should_evaluate)

    @harmless
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **parts: Any) -> None:
        """The Trainer has averaged these over ranks, so one rank reports them."""
        if state.is_world_process_zero:
            values = {_RENAMED.get(name, name): value for name, value in (logs or {}).items()}
            self._run.log(values, state.global_step)

    @harmless
    def on_evaluate(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._mark("evaluation", state)
        self._pause_for_checkpoint(control.should_save)

    @harmless
    def on_save(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._steps is not None and self._steps.active:
            self._steps.end_pause()
        self._mark("checkpoint", state)

    @harmless
    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._run.finish()

    def _pause_for_checkpoint(self, comes_next: bool) -> None:
        """No hook comes just before a checkpoint."""
        if comes_next and self._steps is not None and self._steps.active:
            self._steps.begin_pause("checkpoint")

    def _mark(self, kind: str, state: Any) -> None:
        if state.is_world_process_zero and self._steps is not None and self._steps.active:
            self._steps.session.event(kind, "", state.global_step)


def _describe(session: Session, args: Any, state: Any) -> None:
    session.fill_in(
        plan={
            "total_steps": state.max_steps or None,
            "total_epochs": args.num_train_epochs if args.max_steps < 0 else None,
            "batch_size": args.train_batch_size,
            "precision": "bf16" if args.bf16 else "fp16" if args.fp16 else None,
        },
        training={"seed": args.seed, "gradient_clipping": args.max_grad_norm or None},
        distributed={
            "num_workers": args.world_size,
            "grad_accumulation_steps": args.gradient_accumulation_steps,
        },
    )
