"""PyTorch, Lightning and Transformers. A framework is imported only with its own module."""

from typing import Any

from stepwatch.client.notices import say
from stepwatch.client.run import Run
from stepwatch.client.start import current_session


def watch(model: Any, optimizer: Any, *, step: int | None = None, run: Run | None = None) -> None:
    """Reports each PyTorch step's phase times and `samples`, until the run finishes.

    Pass the model that the loop calls (after DDP and `torch.compile`), and its optimizer or a list of them.
    `step` numbers the next step; without it, the numbers follow those given to `log`.
    `run` defaults to the newest.
    """
    session = current_session() if run is None else run._session
    try:
        from stepwatch.client.launch import is_helper_process
        from stepwatch.integrations.pytorch.hooks import attach
        from stepwatch.integrations.pytorch.numbering import Numbering, steps_taken

        if session is not None and session.open:
            optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
            attach(session, model, optimizers, Numbering(session, step, lambda: steps_taken(optimizers[-1])))
        elif not is_helper_process():
            say("watch does nothing without a run. Call stepwatch.init first.")
    except Exception as error:
        say(f"watch needs a torch.nn.Module and its optimizer, and training goes on unwatched: {error!r}")
