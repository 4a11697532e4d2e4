"""The nonlinear method against an independent NumPy PB-AMD, on the paper's four tasks at rho 0.5.

    python -m benchmarks.paper.solver path/to/paper_tasks.py

The reference's plans are saved, since the head takes minutes a seed. Times are never saved: both sides
run in this process, warm, with the same threads.
"""

import argparse
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import noiseplan as npl
from benchmarks.common.results import interval, print_table, saved
from benchmarks.paper.recipes import as_recipe, load_reference

RHO = 0.5
EVALUATION_PATHS = {"tabular": 512, "fashion-constant": 64, "fashion-restart": 64, "nonlinear-head": 512}


def theirs(reference: ModuleType, name: str, task: Any, seed: int) -> list[float]:
    return reference.pb_amd(task, RHO, task.noise(reference.PATHS[name], 1_000 + seed))[0].tolist()


def ours(reference: ModuleType, task: Any, seed: int) -> np.ndarray:
    return npl.design(
        as_recipe(task), npl.Budget(rho=RHO), "nonlinear", "tracking", reference.FLOOR, seed
    ).charges


def saved_plan(reference: ModuleType, name: str, task: Any, seed: int) -> list[float]:
    return saved(f"solver/{name}-{seed}", lambda: theirs(reference, name, task, seed))


def quality(reference: ModuleType, seeds: int) -> None:
    rows = []
    for name, paths in EVALUATION_PATHS.items():
        excess = []
        for seed in range(seeds):
            task = reference.make(name, seed)
            noise = task.noise(paths, 2_000 + seed)
            plans = ours(reference, task, seed), np.array(saved_plan(reference, name, task, seed))
            mine, baseline = (task.tracking(plan, noise, task.private).mean() for plan in plans)
            excess.append(100 * (mine / baseline - 1))
        rows.append(
            [
                name,
                interval(excess, 3, "+"),
                f"{max(excess):+.3f}",
                f"{np.sum(np.array(excess) < 0)} of {seeds}",
            ]
        )
    print_table(["Task", "Private tracking error above PB-AMD's, %", "Worst seed", "Lower in"], rows)


def speed(reference: ModuleType, seeds: int) -> None:
    rows, ratios = [], []
    for name in EVALUATION_PATHS:
        seconds = np.zeros(2)
        for seed in range(seeds):
            task = reference.make(name, seed)
            ours(reference, task, seed + 100)  # Warms both sides' kernels.
            task.value_and_gradient(np.full(len(task.rates), 0.01), task.noise(2, 0), task.start)
            start = time.perf_counter()
            theirs(reference, name, task, seed)
            middle = time.perf_counter()
            ours(reference, task, seed)
            seconds += np.array([middle - start, time.perf_counter() - middle]) / seeds
        ratios.append(seconds[0] / seconds[1])
        rows.append([name, f"{seconds[0]:.2f}", f"{seconds[1]:.2f}", f"{ratios[-1]:.1f}x"])
    rows.append(["geometric mean", "", "", f"{np.exp(np.log(ratios).mean()):.1f}x"])
    print_table(["Task", "PB-AMD, s", "nonlinear, s", "Ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path)
    parser.add_argument("--seeds", type=int, default=10, help="problem seeds for the tracking error")
    parser.add_argument("--timed-seeds", type=int, default=1, help="problem seeds for the times")
    arguments = parser.parse_args()
    reference = load_reference(arguments.reference)
    if arguments.timed_seeds:
        speed(reference, arguments.timed_seeds)
    if arguments.seeds:
        quality(reference, arguments.seeds)


if __name__ == "__main__":
    main()
