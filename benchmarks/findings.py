"""How often planted faults are found, and how often healthy runs are disturbed.

python benchmarks/findings.py [--seeds N] [--healthy N] [--first-seed N] [FAULT...]
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.eta import CURVES, read_curve
from benchmarks.simulator import FAULTS, Job, simulate
from stepwatch.analytics import Finding, analyse, diagnose
from tests.analytics.memory_run import MemoryRun

SIZES = (0.1, 0.15, 0.3, 0.6, 1.5)
LOSS_KINDS = {"spike": "loss_spike", "diverged": "diverging", "non_finite": "non_finite"}


def warnings_of(run: MemoryRun, at_step: int | None = None) -> list[Finding]:
    return [each for each in diagnose(run, at_step).findings if each.severity != "info"]


def judge(job: Job, fault: str) -> tuple[bool, float | None, list[Finding]]:
    """Whether one warning has the right kind and ranks, its slowdown's error, and any other warnings."""
    warnings = warnings_of(job.run)
    right = [each for each in warnings if each.kind == FAULTS[fault] and each.ranks == job.ranks]
    if fault == "hot_gpu":
        right = [each for each in right if each.evidence.get("cause") == "gpu_throttled"]
    expected = {"hot_gpu": "gpu_throttled", "dead_rank": "stalled"}.get(fault)
    others = [each for each in warnings if each not in right[:1] and each.kind != expected]
    error = right[0].cost.slowdown / job.slowdown - 1 if right and job.slowdown else None
    return bool(right), error, others


def planted(faults: list[str], seeds: range, verbose: bool) -> None:
    print(f"{'fault':24}{'found':>9}{'at 10%':>9}{'worst slowdown error':>22}{'other warnings':>16}")
    totals = []
    for place, fault in enumerate(FAULTS):
        if fault not in faults:
            continue
        results = []
        for seed in seeds:
            for turn, size in enumerate(SIZES):
                job = simulate(number := seed * 1000 + place * 10 + turn, fault, size)
                found, error, others = judge(job, fault)
                results.append((size, found, abs(error or 0), bool(others)))
                if verbose and (not found or others or abs(error or 0) > 0.1):
                    print(
                        f"  seed {number}, size {size}, steps {job.first_step}-{job.last_step}, error {error}"
                    )
                    for each in diagnose(job.run).findings:
                        print(f"    {each.severity} {each.first_step}-{each.last_step} {each.summary}")
        _row(fault, np.array(results))
        totals += results
    if totals:
        _row("all", np.array(totals))


def _row(name: str, results: np.ndarray) -> None:
    sizes, found, errors, others = results.T
    smallest = found[sizes == SIZES[0]]
    counts = f"{found.sum():.0f}/{len(found)}", f"{smallest.sum():.0f}/{len(smallest)}"
    print(f"{name:24}{counts[0]:>9}{counts[1]:>9}{errors.max():>22.1%}{others.sum():>16.0f}", flush=True)


def healthy(seeds: range) -> None:
    disturbed = 0
    for seed in seeds:
        warnings = warnings_of(simulate(10**6 + seed).run)
        disturbed += bool(warnings)
        for each in warnings:
            print(f"  seed {10**6 + seed}: {each.summary}")
    print(f"healthy runs with a warning: {disturbed} of {len(seeds)}")


def real_curves() -> None:
    """Each curve as a whole, and its lowest stability when asked at 10%, 20% ... 100%."""
    for name, label in json.loads((CURVES / "labels.json").read_text()).items():
        steps, times, loss = read_curve(name)
        run = MemoryRun().log(steps, times, loss=loss)
        asked = [int(steps[len(steps) * tenth // 10 - 1]) for tenth in range(1, 11)]
        stability = min(analyse(run, at_step=step).performance.training_stability for step in asked)
        found = sorted(
            (each.first_step, each.kind) for each in warnings_of(run) if each.kind in LOSS_KINDS.values()
        )
        ever = sum(any(each.kind in LOSS_KINDS.values() for each in warnings_of(run, step)) for step in asked)
        shown = ", ".join(f"{kind} at {step}" for step, kind in found[:8])
        print(f"{name:28}{label['label']:11}stability {stability:.2f}, warned {ever:2} of 10 times  {shown}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("faults", nargs="*", default=list(FAULTS), metavar="FAULT")
    parser.add_argument("--seeds", type=int, default=8, help="runs for each fault and size")
    parser.add_argument("--healthy", type=int, default=300)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--verbose", action="store_true", help="show each miss")
    args = parser.parse_args()
    planted(
        args.faults if args.seeds else [], range(args.first_seed, args.first_seed + args.seeds), args.verbose
    )
    healthy(range(args.first_seed * 1000, args.first_seed * 1000 + args.healthy))
    if CURVES.exists():
        real_curves()


if __name__ == "__main__":
    main()
