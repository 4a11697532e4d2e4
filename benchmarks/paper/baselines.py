"""PB-AMD against projected gradient and a penalty method, each run to the same gap.

    python -m benchmarks.paper.baselines [path/to/reference.py]

All three call one objective on the same fixed paths, in double precision, and share the Armijo rule. Its
evaluations take nearly all of their time, so those are what is counted.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from benchmarks.common.results import print_table, saved
from benchmarks.paper import tasks
from benchmarks.paper.reference import Reference
from benchmarks.paper.training import FLOOR, Task

RHO, TOLERANCE, MAX_EVALUATIONS = 0.5, 1e-4, 100
FEW_PATHS = {tasks.TABULAR: 16, tasks.CONSTANT: 2, tasks.RESTART: 2, tasks.HEAD: 4}
FIRST_PENALTY, PENALTY_GROWTH = 10.0, 10.0


@dataclass(frozen=True)
class Point:
    charges: np.ndarray
    value: float
    gradient: np.ndarray

    @property
    def gap(self) -> float:
        """The most that moving budget could gain, to first order."""
        return float((self.gradient - self.gradient.min()) @ (self.charges - FLOOR))


class Objective:
    """Tracking error on fixed public paths, in units of its value under uniform noise."""

    def __init__(self, task: Task, white: torch.Tensor) -> None:
        self._task, self._white, self._target = task, white, task.noiseless(task.public)
        self._unit, self.evaluations = 1.0, 0
        uniform = self(np.full(len(white), RHO / len(white)))
        self._unit, self.start = uniform.value, Point(uniform.charges, 1.0, uniform.gradient / uniform.value)

    def __call__(self, charges: np.ndarray) -> Point:
        self.evaluations += 1
        leaf = torch.tensor(charges, requires_grad=True)
        ends = self._task.trained(self._task.public, leaf, self._white)
        value = (ends - self._target).square().sum(1).mean() / self._unit
        return Point(charges, value.item(), torch.autograd.grad(value, leaf)[0].numpy())

    def descend(self, here: Point, move: Callable[[Point, float], np.ndarray], penalty: float = 0) -> Point:
        """Armijo steps on the objective plus the penalty, until the gap is met or evaluations run out."""

        def penalised(point: Point) -> Point:
            excess = point.charges.sum() / RHO - 1
            value, gradient = point.value + penalty * excess**2 / 2, point.gradient + penalty * excess / RHO
            return Point(point.charges, value, gradient)

        step = 0.3
        while here.gap > TOLERANCE and self.evaluations < MAX_EVALUATIONS:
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
        return scaled_to_budget(point.charges * factors)

    return objective.descend(objective.start, move)


def projected_gradient(objective: Objective) -> Point:
    def move(point: Point, step: float) -> np.ndarray:
        above = _gradient_step(point, step) - FLOOR
        totals = np.cumsum(np.sort(above)[::-1]) - (RHO - FLOOR * len(above))
        return FLOOR + np.maximum(above - np.max(totals / np.arange(1, len(above) + 1)), 0)

    return objective.descend(objective.start, move)


def penalty_with_repair(objective: Objective) -> Point:
    """Overspending is penalised, more each round. A round ends by scaling the charges to the budget."""
    here, penalty = objective.start, FIRST_PENALTY

    def move(point: Point, step: float) -> np.ndarray:
        return np.maximum(_gradient_step(point, step), FLOOR)

    while here.gap > TOLERANCE and objective.evaluations < MAX_EVALUATIONS:
        here = objective(scaled_to_budget(objective.descend(here, move, penalty).charges))
        penalty *= PENALTY_GROWTH
    return here


def scaled_to_budget(weights: np.ndarray) -> np.ndarray:
    """max(FLOOR, scale * weights), adding up to RHO."""
    # Each guess at how many steps are above the floor gives a scale, and a wrong guess too large a one.
    scales = (RHO - FLOOR * np.arange(len(weights))[::-1]) / np.cumsum(np.sort(weights)[::-1])
    return np.maximum(FLOOR, scales.min() * weights)


def _gradient_step(point: Point, step: float) -> np.ndarray:
    """Scaled so that from uniform charges it is PB-AMD's step, to first order."""
    return point.charges - step * RHO**2 / len(point.charges) * point.gradient


SOLVERS = {"PB-AMD": pb_amd, "projected gradient": projected_gradient, "penalty": penalty_with_repair}


def solve(name: str, seed: int, paths: int) -> dict[str, list[float]]:
    """Each solver's evaluations and last gap."""
    task, found = tasks.make(name, seed).double(), {}
    for label, solver in SOLVERS.items():
        objective = Objective(task, task.white_noise(paths, 1_000 + seed))
        gap = solver(objective).gap
        found[label] = [objective.evaluations, gap]
    return found


def rows(name: str, seeds: int, paths: int) -> list[list[str]]:
    cells = [
        saved(f"paper/baselines-{name}-{seed}-{paths}", partial(solve, name, seed, paths))
        for seed in range(seeds)
    ]
    table = []
    for label in SOLVERS:
        counts, gaps = np.transpose([cell[label] for cell in cells])
        reached = f"{(gaps <= TOLERANCE).sum()} of {seeds}"
        table.append([name, label, f"{counts.mean():.1f}", reached, f"{gaps.max():.0e}"])
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Reference, nargs="?", help="an outside implementation to check by")
    parser.add_argument("--seeds", type=int, default=2, help="problem seeds")
    parser.add_argument("--tasks", nargs="+", choices=tasks.PATHS, default=list(tasks.PATHS))
    parser.add_argument("--full", action="store_true", help="use the paper's path counts")
    arguments = parser.parse_args()
    table = []
    for name in arguments.tasks:
        if arguments.reference:
            arguments.reference.check(name, tasks.make(name, 0))
        table += rows(name, arguments.seeds, tasks.PATHS[name].design if arguments.full else FEW_PATHS[name])
    print_table(["Task", "Solver", "Evaluations", "Reached the gap", "Worst gap"], table)


if __name__ == "__main__":
    main()
