"""`stepwatch.init`."""

import itertools
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from stepwatch.client.configs import AsyncConfig, Config, DistributedConfig, TrainingConfig
from stepwatch.client.exits import watcher
from stepwatch.client.launch import Launch, is_helper_process, slurm_deadline
from stepwatch.client.notices import say
from stepwatch.client.run import Run
from stepwatch.client.session import Session
from stepwatch.client.spool import spool_root
from stepwatch.client.tickets import make_ticket
from stepwatch.contract.limits import MAX_RANK, check_integer
from stepwatch.sensors.job import sample_for_job

_SEAT_PATIENCE_SECONDS = 3.0

_ordinals = itertools.count()


def init(
    name: str | None = None,
    *,
    id: str | None = None,
    project: str | None = None,
    tags: Sequence[str] | None = None,
    notes: str | None = None,
    params: Any = None,
    plan: Mapping[str, Any] | None = None,
    training: TrainingConfig | Mapping[str, Any] | None = None,
    distributed: DistributedConfig | Mapping[str, Any] | None = None,
    async_sgd: AsyncConfig | Mapping[str, Any] | None = None,
    url: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    stage: int | None = None,
    gpus: bool = True,
) -> Run:
    """Starts reporting this process. Call it on every rank: they find their common run by themselves.

    An `id` (default STEPWATCH_RUN_ID) that exists is resumed as a new attempt. A wrong argument raises
    ValueError; a server that is away does not. See docs/client.md for each argument.
    """
    if is_helper_process():
        return Run()
    layout = dict(distributed.declared() if isinstance(distributed, Config) else distributed or {})
    launch = Launch.detect(layout.get("rank") if rank is None else rank, world_size)
    if world_size is None and layout.get("num_workers") and launch.world_size < layout["num_workers"]:
        launch = Launch.detect(launch.rank, layout["num_workers"])
    if launch.world_size > 1:
        layout.setdefault("num_workers", launch.world_size)
    if stage is not None:
        stage = check_integer("stage", stage, 0, MAX_RANK)
    run_id = id if id is not None else os.environ.get("STEPWATCH_RUN_ID") or None
    ticket, ranks_agree = make_ticket(launch, run_id, next(_ordinals))

    session = Session(url, launch, ticket, stage, spool_root())
    labels = {"name": name, "project": project, "tags": tags, "notes": notes, "params": params}
    sections = {"plan": plan, "training": training, "async_sgd": async_sgd}
    session.update(labels | sections | {"distributed": layout if layout or distributed is not None else None})
    run = activate(session, gpus)
    if "SLURM_JOB_END_TIME" in os.environ:
        _report_deadline(session)
    elif "SLURM_JOB_ID" in os.environ and launch.rank == 0:
        threading.Thread(target=_report_deadline, args=(session,), daemon=True).start()

    if not ticket.fixed:
        session.reporter.sender.tried.wait(_SEAT_PATIENCE_SECONDS)
    if session.seat is None and not ranks_agree:
        say(
            f"Rank {launch.rank} cannot agree on a run with the others until the server answers. "
            "To be sure of one run, set STEPWATCH_RUN_ID, or call stepwatch.init after init_process_group."
        )
    return run


def activate(session: Session, gpus: bool = True) -> Run:
    session.start()
    watcher.add(session)
    if gpus:
        sample_for_job(session)
    return Run(session)


def current_session() -> Session | None:
    """The newest run of this process that has not finished."""
    return next((session for session in reversed(watcher.sessions) if session.open), None)


def _report_deadline(session: Session) -> None:
    try:
        session.fill_in(plan={"deadline": slurm_deadline()})
    except Exception as error:
        session.notices.fault("Reading SLURM's time limit", error)
