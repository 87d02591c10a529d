"""Times collective calls, so that waiting for a slow rank does not make a healthy one look slow.

PyTorch has no hook for these, so the calls are wrapped. With no watched run a wrapper only passes through.
"""

from collections.abc import Callable
from contextlib import suppress
from threading import get_ident
from typing import Any

import torch

from stepwatch.client.clock import PAUSES, PhaseClock

# Gloo blocks in `Work.wait`. NCCL may instead queue the wait on the compute stream, within these calls.
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "barrier", "monitored_barrier"),
    *("allgather", "_allgather_base", "all_gather_single", "gather", "scatter", "send", "recv"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
    *("alltoall", "alltoall_base", "all_to_all_single"),
)
_LEFT_ALONE = PAUSES | {"gradient_sync", "wait"}

_clock: PhaseClock | None = None
_installed = False


def count_on(clock: PhaseClock | None) -> None:
    global _clock, _installed
    _clock = clock
    if clock is not None and not _installed and torch.distributed.is_available():
        _installed = True
        # DDP's broadcast of buffers, such as BatchNorm's, before the forward pass.
        _wrap(torch.distributed, "_broadcast_coalesced", "gradient_sync")
        _wrap(torch.distributed.Work, "wait", "wait")
        for name in _COLLECTIVES:
            _wrap(torch.distributed.ProcessGroup, name, "wait")


def _wrap(owner: Any, name: str, phase: str) -> None:
    if (call := getattr(owner, name, None)) is not None:
        setattr(owner, name, torch.compiler.disable(_timed(call, phase)))


def _timed(call: Callable[..., Any], phase: str) -> Callable[..., Any]:
    def timed(*args: Any, **kwargs: Any) -> Any:
        clock, outer = _clock, None
        if clock is not None and clock.thread == get_ident() and clock.phase not in _LEFT_ALONE:
            with suppress(Exception):
                outer = clock.switch(phase)
        try:
            return call(*args, **kwargs)
        finally:
            if clock is not None and outer is not None:
                with suppress(Exception):
                    clock.switch(outer)

    return timed
