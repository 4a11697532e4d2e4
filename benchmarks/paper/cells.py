"""One plan and its score on private data, for each task, seed, budget and method. All are saved."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np

import noiseplan as npl
from benchmarks.common.results import saved
from benchmarks.paper.recipes import as_recipe

NOISELESS = "noiseless linearized"
"""The paper's baseline: exact gains along the run without noise. Ours are measured along noisy runs."""
PERTURBED = " on perturbed data"
CHUNK = 16


@dataclass(frozen=True)
class Effort:
    design_paths: int
    evaluation_paths: int
    design_batch: int | None = None
    """Records in a simulated step, if fewer than the task's."""


@dataclass(frozen=True)
class Problem:
    reference: ModuleType
    name: str
    seed: int
    effort: Effort

    def score(self, method: str, rho: float) -> dict[str, float]:
        """Tracking error on the private records, and test accuracy. Methods share the noise."""
        effort = f"{self.effort.design_paths}x{self.effort.design_batch or 'all'}"
        cell = f"paper/{self.name}-{self.seed}-{rho:g}-{method.replace(' ', '-')}-{effort}"
        charges = saved(cell, lambda: self._design(method, rho).charges.tolist())
        # Named by the charges, since on some tasks two methods give the same.
        plan = hashlib.sha256(np.round(charges, 12).tobytes()).hexdigest()[:16]
        cell = f"paper/{self.name}-{self.seed}-score-{plan}-{self.effort.evaluation_paths}"
        return saved(cell, lambda: self._evaluate(np.array(charges)))

    @cached_property
    def task(self) -> Any:
        return self.reference.make(self.name, self.seed)

    def _design(self, method: str, rho: float) -> npl.Plan:
        task, budget, floor = self.task, npl.Budget(rho=rho), self.reference.FLOOR
        if method == NOISELESS:
            model = npl.Linear(np.ones(len(task.rates)), np.sqrt(2 * task.linear_coefficients()))
            return npl.design(model, budget, "linearized", floor=floor)
        if method.endswith(PERTURBED):
            task, method = _perturbed(task, self.seed), method.removesuffix(PERTURBED)
        batch_size = self.effort.design_batch or task.batches.shape[1]
        options = npl.Options(paths=self.effort.design_paths, batch_size=batch_size)
        if method in ("linearized", "nonlinear"):  # As users get them, and from the same probes.
            options = npl.Options()
        return npl.design(as_recipe(task), budget, method, "tracking", floor, self.seed, options=options)

    def _evaluate(self, charges: np.ndarray) -> dict[str, float]:
        task, errors, accuracies = self.task, [], []
        target, scales = task.noiseless(task.private)[-1], task.scales(charges)[:, None, None]
        for chunk in range(self.effort.evaluation_paths // CHUNK):
            *_, last = task.states(task.private, scales * task.noise(CHUNK, (2_000, self.seed, chunk)))
            errors.append(np.square(last - target).sum(1))
            accuracies.append(task.model.accuracy(last, *task.test))
        return {"tracking": np.mean(errors), "accuracy": 100 * np.mean(accuracies)}


def _perturbed(task: Any, seed: int) -> Any:
    """A tenth of the public labels are wrong, and the public features are shrunk and blurred."""
    (features, labels), rng = task.public, np.random.default_rng((3_000, seed))
    classes, wrong = labels.max() + 1, rng.permutation(len(labels)) < len(labels) // 10
    labels = (labels + wrong * rng.integers(1, classes, len(labels))) % classes
    return replace(task, public=(0.9 * features + 0.15 * rng.normal(size=features.shape), labels))
