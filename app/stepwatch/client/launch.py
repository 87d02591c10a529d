"""What the launcher's environment says about this process: torchrun, Open MPI, SLURM or none."""

import os
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from stepwatch.contract.limits import MAX_RANK, check_integer

# Rank, world size, local rank, local size. The innermost launcher comes first: under `srun torchrun`,
# SLURM counts torchrun's agents.
_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_SLURM = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "")

LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "")


@dataclass(frozen=True)
class Launch:
    rank: int
    world_size: int
    node: str
    local_rank: int
    node_ranks: tuple[int, ...]  # The ranks on this node by local rank; empty when unknown.

    @classmethod
    def detect(
        cls, rank: int | None = None, world_size: int | None = None, env: Mapping[str, str] = os.environ
    ) -> Self:
        """Arguments win over PyTorch's process group, which wins over the environment."""
        names = _variables(env)
        found_rank, found_size, local_rank, local_size = (number(env, name) for name in names)
        if names is _SLURM and found_size is None:
            found_size = number(env, "SLURM_NTASKS")
        if (group := process_group()) is not None:
            found_rank, found_size = group.get_rank(), group.get_world_size()
        rank = check_integer("rank", (found_rank or 0) if rank is None else rank, 0, MAX_RANK)
        if world_size is None:
            world_size = max(found_size or 1, rank + 1)
        world_size = check_integer("world_size", world_size, rank + 1, MAX_RANK + 1)

        if local_rank is None:
            local_rank = number(env, "LOCAL_RANK")
        if local_rank is None or world_size == 1:  # Started by hand, or by `spawn`.
            one_node = env.get("MASTER_ADDR", "") in LOOPBACK
            local_rank, local_size = (rank, world_size) if one_node else (0, 1)
        first = rank - local_rank
        node_ranks = tuple(range(first, first + (local_size or 0))) if first >= 0 else ()
        if names is _SLURM and world_size > 1:
            node_ranks = tuple(
                int(task) for task in env.get("SLURM_GTIDS", "").split(",") if task.isdecimal()
            )
        return cls(rank, world_size, socket.gethostname(), local_rank, node_ranks)


def _variables(env: Mapping[str, str]) -> tuple[str, ...]:
    for names in (_TORCHRUN, _OPEN_MPI):
        if number(env, names[0]) is not None:
            return names
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, though it is one process outside any step.
    in_batch_script = "SLURM_JOB_NAME" in env and "SLURM_STEP_ID" not in env and "SLURM_STEPID" not in env
    return ("", "", "", "") if in_batch_script else _SLURM


def number(env: Mapping[str, str], name: str) -> int | None:
    text = env.get(name, "").strip()
    return int(text) if text.isdecimal() else None


def process_group() -> Any:
    """`torch.distributed` if the job has started it, else None. Never imports torch."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed
    return None


def is_helper_process() -> bool:
    """True in a DataLoader worker, and while a spawned child imports its parent's script."""
    if (data := sys.modules.get("torch.utils.data")) is not None and data.get_worker_info() is not None:
        return True
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and getattr(multiprocessing.current_process(), "_inheriting", False)


def slurm_deadline(env: Mapping[str, str] = os.environ) -> int | None:
    """When the allocation ends, in Unix seconds. SLURM before 23.02 has to be asked, which can be slow."""
    end = number(env, "SLURM_JOB_END_TIME")
    if end is None and (job := number(env, "SLURM_JOB_ID")) is not None:
        import subprocess

        try:
            answer = subprocess.run(
                ["squeue", "--noheader", f"--jobs={job}", "--format=%e"],
                env={**env, "SLURM_TIME_FORMAT": "%s"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=20,
            )
        except (OSError, subprocess.SubprocessError):
            return None
        end = number({"end": answer.stdout}, "end")
    return end or None
