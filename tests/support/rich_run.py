"""A run with some of everything that can be stored."""

import math

SETTINGS = {
    "name": "=rich, 损失",
    "tags": ["a", "b"],
    "notes": "two\nlines",
    "params": {"optimizer": {"lr": 0.001, "betas": [0.9, 0.95]}},
    "plan": {"total_steps": 9000},
    "training": {"seed": 7},
    "distributed": {"num_workers": 2},
}


def loss(step, rank, attempt):
    return math.nan if (step, rank) == (2500, 1) else 3 - step / 4096 + rank / 8 + attempt / 1024


def fill(run):
    run.put(**SETTINGS)
    for attempt, steps in enumerate([range(3000), range(2800, 3100)]):
        for rank in range(2):
            rows = [
                {
                    "step": s,
                    "time": 1.7e9 + s / 4 + 900 * attempt,
                    "loss": loss(s, rank, attempt),
                    "step_time": 0.25,
                }
                for s in steps
            ]
            run.log(rows, rank=rank, attempt=attempt, node=f"-node{rank}", stage=0)
    run.log(
        [{"step": 0, "time": None, "=1+1": -0.0, 'a,"b"': "-inf"}, {"step": 5, "time": 5, "=1+1": 5e-324}]
    )
    run.log([{"step": 5, "time": 6, "=1+1": 1 / 3}], attempt=1)
    run.post("heartbeat", {"rank": 1, "step": 3100, "phase": "data", "phase_age": 2.5})
    run.post(
        "finish", {"attempt": 0, "status": "failed", "rank": 1, "error": "out of memory", "time": 1.7e9 + 800}
    )
    run.post("finish", {"attempt": 0, "status": "preempted", "rank": 0, "time": 1.7e9 + 801})
    for node in ("-node1", "-node0"):
        gpu = {"index": 0, "uuid": f"GPU{node}", "name": "T4", "rank": int(node[-1])}
        readings = [gpu | {"time": 1.7e9 + i, "power_w": 60.5 + i, "throttle_reasons": 4} for i in range(3)]
        run.post("gpu", {"node": node, "readings": readings})
    run.post("events", {"kind": "checkpoint", "step": 2800, "time": 1.7e9 + 700, "message": "saved"})
    return run
