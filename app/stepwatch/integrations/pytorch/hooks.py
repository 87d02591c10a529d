"""Attaches a step timer to a model and its optimizers, leaving no trace in their copies and pickles."""

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch

from stepwatch.client.clock import GAP, PAUSES
from stepwatch.client.session import Session
from stepwatch.integrations.pytorch.numbering import Numbering
from stepwatch.integrations.pytorch.steps import TorchSteps
from stepwatch.integrations.pytorch.tensors import batch_size

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
_FLAG_TABLES = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_always_called")


def attach(session: Session, model: Any, optimizers: Sequence[Any], numbering: Numbering) -> TorchSteps:
    """A step ends with the last of `optimizers`."""
    optimizers = [_unwrapped(optimizer) for optimizer in optimizers]
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"the model is a {type(model).__name__}")
    steps = TorchSteps(session, model, numbering)
    hooks = _Hooks(steps, model)
    try:
        _register(
            steps, model.register_forward_pre_hook, hooks.before_forward, prepend=True, with_kwargs=True
        )
        _register(steps, model.register_forward_hook, hooks.after_forward, always_call=True)
        for optimizer in optimizers:
            _register(steps, optimizer.register_step_pre_hook, hooks.before_update)
        _register(steps, optimizers[-1].register_step_post_hook, hooks.after_update)
    except Exception:
        steps.close()
        raise
    if "__getstate__" not in vars(model):
        vars(model)["__getstate__"] = MethodType(_state_without_hooks, model)
        steps.on_close.append(lambda: vars(model).pop("__getstate__", None))
    return steps


def _unwrapped(optimizer: Any) -> Any:
    """Accelerate, Lightning and DeepSpeed wrap the optimizer whose `step` runs the hooks."""
    while "_optimizer_step_post_hooks" not in vars(optimizer):
        inner = getattr(optimizer, "optimizer", None)
        if inner is None:
            raise TypeError(f"the optimizer is a {type(optimizer).__name__}")
        optimizer = inner
    return optimizer


def _register(
    steps: TorchSteps, register: Callable[..., Any], action: Callable[..., None], **how: Any
) -> None:
    is_compiling = torch.compiler.is_compiling

    def hook(*args: Any) -> None:
        # Inside a compiled region, a hook that does nothing keeps the graph whole.
        if not is_compiling() and steps.active:
            try:
                action(*args)
            except Exception as error:
                steps.give_up(error)

    steps.on_close.append(register(hook, **how).remove)


def _state_without_hooks(model: Any) -> dict[str, Any]:
    kind: Any = type(model)
    state = dict(kind.__getstate__(model))
    state.pop("__getstate__", None)
    ours = {
        key
        for table in _HOOK_TABLES
        for key, hook in state.get(table, {}).items()
        if getattr(hook, "__module__", None) == __name__
    }
    for table in {*_HOOK_TABLES, *_FLAG_TABLES} & state.keys():
        state[table] = type(state[table])(item for item in state[table].items() if item[0] not in ours)
    return state


class _Hooks:
    def __init__(self, steps: TorchSteps, model: Any) -> None:
        self._steps = steps
        self._clock = steps.clock
        self._model = model
        self._calls: list[str] = []  # What each forward pass under way is: a model may call itself.
        self._probe: Any = None
        steps.on_backward = self._end_skipped_step

    def before_forward(self, module: Any, args: Any, kwargs: Any) -> None:
        steps, phase = self._steps, self._clock.phase
        if module is not self._model:
            return
        if self._calls or phase in PAUSES or (phase == "backward" and _in_autograd()):
            self._calls.append("inner")
        elif torch.is_grad_enabled():
            self._calls.append("training")
            self._end_skipped_step()
            plain = args and type(args[0]) is torch.Tensor and args[0].ndim and not kwargs
            steps.begin_forward({"samples": args[0].size(0)} if plain else batch_size(args, kwargs))
        elif steps.in_step and module.training:  # A target or a teacher, within the step.
            self._calls.append("inner")
        else:
            self._calls.append("evaluation")
            steps.begin_pause("evaluation")

    def after_forward(self, module: Any, args: Any, output: Any) -> None:
        if module is self._model and self._calls:
            call = self._calls.pop()
            if call == "training":
                self._steps.expect_backward(output)
            elif call == "evaluation":
                self._clock.switch(GAP)

    def before_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._calls.clear()
        if self._probe is None and self._steps.had_backward:
            self._probe = next((p for p in self._model.parameters() if p.grad is not None), None)
        self._steps.begin_update(with_closure=bool(kwargs.get("closure") or any(args[1:])))

    def after_update(self, *_: Any) -> None:
        self._steps.end_step()

    def _end_skipped_step(self) -> None:
        """Gradients that were thrown away without an update: GradScaler skipped the step."""
        if self._steps.had_backward and self._probe is not None and self._probe.grad is None:
            self._steps.end_step()


def _in_autograd() -> bool:
    """True while activation checkpointing repeats a forward pass."""
    return torch._C._current_graph_task_id() != -1
