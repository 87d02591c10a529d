"""Replays real runs, asks for the ETA at 10%, 20% ... 90% of each, and compares it with plain estimators.

python benchmarks/eta.py [--verbose] [FOLDER of step,time,loss files]
"""

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from stepwatch.analytics import analyse
from tests.analytics.memory_run import MemoryRun

CURVES = Path(__file__).resolve().parents[2] / "shared" / "samples" / "curves"
TQDM_SMOOTHING = 0.3
ESTIMATORS = ("stepwatch", "tqdm", "overall average", "last half")


def read_curve(name: str, folder: Path = CURVES) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    steps, times, loss = np.loadtxt(folder / f"{name}.csv.gz", delimiter=",", skiprows=1).T
    return steps.astype(np.int64), times, loss


def plain_paces(steps: np.ndarray, times: np.ndarray) -> list[float]:
    """Seconds a step by tqdm's moving average, over all steps, and over the last half of them."""
    weights = (1 - TQDM_SMOOTHING) ** np.arange(len(steps) - 1)[::-1]
    moving = (np.diff(times) @ weights) / (np.diff(steps) @ weights)
    return [
        moving,
        *((times[-1] - times[first]) / (steps[-1] - steps[first]) for first in (0, len(steps) // 2)),
    ]


def replay(steps: np.ndarray, times: np.ndarray) -> np.ndarray:
    """A row for each question: each estimator's relative error, whether the interval held, and its width."""
    run = MemoryRun(plan={"total_steps": int(steps[-1]) + int(steps[0] == 0)}).log(steps, times, loss=1.0)
    rows = []
    for tenth in range(1, 10):
        now = (len(steps) - 1) * tenth // 10
        truth, ours = times[-1] - times[now], analyse(run, at_step=int(steps[now])).performance
        plain = [pace * (steps[-1] - steps[now]) for pace in plain_paces(steps[: now + 1], times[: now + 1])]
        errors = [estimate / truth - 1 for estimate in (ours.estimated_completion_time, *plain)]
        rows.append([*errors, ours.eta_low <= truth <= ours.eta_high, (ours.eta_high - ours.eta_low) / truth])
    return np.array(rows)


def replay_all(folder: Path = CURVES) -> dict[str, np.ndarray]:
    names = sorted(path.name.removesuffix(".csv.gz") for path in folder.glob("*.csv.gz"))
    return {name: replay(*read_curve(name, folder)[:2]) for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=CURVES)
    parser.add_argument("--verbose", action="store_true", help="show each run")
    args = parser.parse_args()
    if not (results := replay_all(args.folder)):
        parser.error(f"{args.folder} holds no .csv.gz file")
    for name, rows in results.items() if args.verbose else ():
        errors = "".join(f"{error:8.2%}" for error in np.abs(rows[:, :4]).mean(axis=0))
        print(f"{name:28}{errors}   held {rows[:, 4].sum():.0f} of 9, width {np.median(rows[:, 5]):.2%}")
    rows = np.concatenate(list(results.values()))
    print(f"{len(results)} runs, {len(rows)} questions\n{'relative error':18}{'median':>8}{'mean':>8}")
    for name, errors in zip(ESTIMATORS, np.abs(rows.T), strict=False):
        print(f"{name:18}{np.median(errors):8.2%}{errors.mean():8.2%}")
    # Steady: the overall average is right within 1% every time.
    steady = [rows[:, 5] for rows in results.values() if np.abs(rows[:, 2]).max() < 0.01]
    print(
        f"The 80% interval held {rows[:, 4].mean():.1%} of the time; its median width is "
        f"{np.median(rows[:, 5]):.2%}"
    )
    if steady:
        print(f"of the time left, and {np.median(steady):.2%} on the {len(steady)} steady runs.")


if __name__ == "__main__":
    main()
