"""One plan and its score on private data, for each task, seed, budget and method. All are saved."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

import noiseplan as npl
from benchmarks.common.results import saved
from benchmarks.paper import tasks
from benchmarks.paper.training import FLOOR, Task

NOISELESS = "noiseless linearized"
"""The paper's baseline: exact gains along the run without noise. Ours are measured along noisy runs."""
PERTURBED = " on perturbed data"
BY_DEFAULT = " by default"
"""With the default options, in place of the paper's paths and batches."""
PATHS_AT_ONCE = {tasks.TABULAR: 256, tasks.CONSTANT: 16, tasks.RESTART: 16, tasks.HEAD: 64}


@dataclass(frozen=True)
class Problem:
    name: str
    seed: int

    @cached_property
    def task(self) -> Task:
        return tasks.make(self.name, self.seed)

    def charges(self, method: str, rho: float) -> np.ndarray:
        cell = f"paper/{self.name}-{self.seed}-{rho:g}-{method.replace(' ', '-')}"
        return np.array(saved(cell, lambda: self.design(method, rho).charges.tolist()))

    def design(self, method: str, rho: float) -> npl.Plan:
        task, budget = self.task, npl.Budget(rho=rho)
        if method == NOISELESS:
            model = npl.Linear(np.ones(len(task.rates)), np.sqrt(2 * task.noiseless_coefficients()))
            return npl.design(model, budget, "linearized", floor=FLOOR)
        if method.endswith(PERTURBED):
            task, method = tasks.perturbed(task, self.seed), method.removesuffix(PERTURBED)
        options = npl.Options(paths=tasks.PATHS[self.name].design, batch_size=task.batches.shape[1])
        if method.endswith(BY_DEFAULT):
            options, method = npl.Options(), method.removesuffix(BY_DEFAULT)
        return npl.design(task.recipe(), budget, method, "tracking", FLOOR, self.seed, options=options)

    def score(self, charges: np.ndarray) -> dict[str, float]:
        """Tracking error on the private records, and test accuracy. All plans share the noise."""
        # Named by the charges, since on some tasks two methods give the same.
        plan = hashlib.sha256(np.round(charges, 12).tobytes()).hexdigest()[:16]
        return saved(f"paper/{self.name}-{self.seed}-score-{plan}", lambda: self._evaluate(charges))

    def _evaluate(self, charges: np.ndarray) -> dict[str, float]:
        task, paths, errors, accuracies = self.task, PATHS_AT_ONCE[self.name], [], []
        target = task.noiseless(task.private)
        for chunk in range(tasks.PATHS[self.name].evaluation // paths):
            white = task.white_noise(paths, 1_000_000 + 100 * self.seed + chunk)
            ends = task.trained(task.private, torch.tensor(charges), white)
            errors.append((ends - target).double().square().sum(1).mean().item())
            accuracies.append(task.accuracy(ends))
        return {"tracking": np.mean(errors), "accuracy": np.mean(accuracies)}
