"""PB-AMD against projected gradient and a penalty method, each run to the same gap.

    python -m benchmarks.paper.baselines path/to/paper_tasks.py

All three call one NumPy objective on the same fixed paths, and share the Armijo rule. They are timed one
after the other in one process, and saved together.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.common.results import print_table, saved
from benchmarks.paper.recipes import load_reference

RHO, TOLERANCE, MAX_EVALUATIONS = 0.5, 1e-4, 100
PATHS = {"tabular": 16, "fashion-constant": 2, "fashion-restart": 2, "nonlinear-head": 4}
FIRST_PENALTY, PENALTY_GROWTH = 10.0, 10.0


@dataclass(frozen=True)
class Point:
    charges: np.ndarray
    value: float
    gradient: np.ndarray


class Objective:
    """Tracking error on fixed public paths, in units of its value under uniform noise."""

    def __init__(self, reference: ModuleType, task: Any, noise: np.ndarray) -> None:
        self.reference, self._task, self._noise = reference, task, noise
        self._target, uniform = task.noiseless(task.public)[-1], np.full(len(noise), RHO / len(noise))
        self._unit, gradient = task.value_and_gradient(uniform, noise, self._target)
        self.start, self.evaluations = Point(uniform, 1.0, gradient / self._unit), 1

    def __call__(self, charges: np.ndarray) -> Point:
        self.evaluations += 1
        value, gradient = self._task.value_and_gradient(charges, self._noise, self._target)
        return Point(charges, value / self._unit, gradient / self._unit)

    def gap(self, point: Point) -> float:
        return self.reference.gap(point.charges, point.gradient)

    def descend(self, here: Point, move: Callable[[Point, float], np.ndarray], penalty: float = 0) -> Point:
        """Armijo steps on the objective plus the penalty, until the gap is met or evaluations run out."""

        def penalised(point: Point) -> Point:
            excess = point.charges.sum() / RHO - 1
            value, gradient = point.value + penalty * excess**2 / 2, point.gradient + penalty * excess / RHO
            return Point(point.charges, value, gradient)

        step = 0.3
        while self.gap(here) > TOLERANCE and self.evaluations < MAX_EVALUATIONS:
            start = penalised(here)
            trial = self(move(start, step))
            if penalised(trial).value <= start.value + 0.1 * start.gradient @ (trial.charges - start.charges):
                here, step = trial, min(2.0, 1.1 * step)
            else:
                step /= 2
        return here


def pb_amd(objective: Objective) -> Point:
    def move(point: Point, step: float) -> np.ndarray:
        factors = np.exp(-step * RHO * (point.gradient - point.gradient.min()))
        return objective.reference.allocate(point.charges * factors, RHO)

    return objective.descend(objective.start, move)


def projected_gradient(objective: Objective) -> Point:
    floor = objective.reference.FLOOR

    def move(point: Point, step: float) -> np.ndarray:
        above = _gradient_step(point, step) - floor
        totals = np.cumsum(np.sort(above)[::-1]) - (RHO - floor * len(above))
        return floor + np.maximum(above - np.max(totals / np.arange(1, len(above) + 1)), 0)

    return objective.descend(objective.start, move)


def penalty_with_repair(objective: Objective) -> Point:
    """Overspending is penalised, more each round. A round ends by scaling the charges to the budget."""
    reference, here, penalty = objective.reference, objective.start, FIRST_PENALTY

    def move(point: Point, step: float) -> np.ndarray:
        return np.maximum(_gradient_step(point, step), reference.FLOOR)

    while objective.gap(here) > TOLERANCE and objective.evaluations < MAX_EVALUATIONS:
        here = objective(reference.allocate(objective.descend(here, move, penalty).charges, RHO))
        penalty *= PENALTY_GROWTH
    return here


def _gradient_step(point: Point, step: float) -> np.ndarray:
    """Scaled so that from uniform charges it is PB-AMD's step, to first order."""
    return point.charges - step * RHO**2 / len(point.charges) * point.gradient


SOLVERS = {"PB-AMD": pb_amd, "projected gradient": projected_gradient, "penalty": penalty_with_repair}


def solve(reference: ModuleType, name: str, seed: int, paths: int) -> dict[str, list[float]]:
    """Each solver's seconds, evaluations and last gap."""
    task, found = reference.make(name, seed), {}
    noise = task.noise(paths, 1_000 + seed)
    Objective(reference, task, noise)  # Warms the kernels.
    for label, solver in SOLVERS.items():
        start = time.perf_counter()
        objective = Objective(reference, task, noise)
        gap = objective.gap(solver(objective))
        found[label] = [time.perf_counter() - start, objective.evaluations, gap]
    return found


def rows(reference: ModuleType, name: str, seeds: int, paths: int) -> list[list[str]]:
    cells = [
        saved(f"paper/solvers-{name}-{seed}-{paths}", partial(solve, reference, name, seed, paths))
        for seed in range(seeds)
    ]
    table = []
    for label in SOLVERS:
        seconds, counts, gaps = np.transpose([cell[label] for cell in cells])
        reached = f"{(gaps <= TOLERANCE).sum()} of {seeds}"
        table.append(
            [name, label, f"{counts.mean():.1f}", f"{seconds.mean():.2f}", reached, f"{gaps.max():.0e}"]
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path)
    parser.add_argument("--seeds", type=int, default=2, help="problem seeds")
    parser.add_argument("--tasks", nargs="+", choices=PATHS, default=list(PATHS))
    parser.add_argument("--full", action="store_true", help="use the paper's path counts")
    arguments = parser.parse_args()
    reference = load_reference(arguments.reference)
    paths = reference.PATHS if arguments.full else PATHS
    table = [row for name in arguments.tasks for row in rows(reference, name, arguments.seeds, paths[name])]
    print_table(["Task", "Solver", "Evaluations", "Seconds", "Reached the gap", "Worst gap"], table)


if __name__ == "__main__":
    main()
