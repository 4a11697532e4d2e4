"""The search behind the default geometry: each of its settings is moved in turn. No test record is read.

python -m benchmarks.accuracy.rule
"""

from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np

from benchmarks.accuracy.geometry import Arm
from benchmarks.accuracy.tasks import TASKS
from benchmarks.common.rates import TUNING_SEED
from benchmarks.common.results import print_table, saved
from benchmarks.common.training import accuracy, train_with_plan
from noiseplan.geometry import whitener
from noiseplan.geometry.blocks import blocks_of
from noiseplan.geometry.rule import GeometryRule, Whitenable

SETTINGS, SEEDS = (("relu-sgd", 2), ("standardised", 2), ("dinov2", 1), ("minilm", 1)), 2
CHANGES = {"spent": (0.03, 0.15), "window": (0.1, 0.6), "damping": (0.3, 3.0), "balance": (0.0, 2.0)}
"""The balance is a power on the boost with which a whitened layer keeps its part of the clip."""


def validation_accuracy(arm: Arm, seed: int, balance: float = 1.0, **changes: float) -> float:
    task, plan, whitening = TASKS[arm.task], arm.plan(), whitener._whitening
    recipe = task.recipe(arm.scaled_rate(task.first_rate), seed)
    blocks = blocks_of(recipe.model, list(recipe.model.parameters()))
    layers = [Whitenable(block.name, block.width) for block in blocks]
    geometry = GeometryRule(**changes).choose(layers, plan.noise_multipliers, task.batch_size)

    def rebalanced(*arguments: object) -> dict[str, object]:
        found = whitening(*arguments)
        return found | {"boost": found["boost"] ** balance}

    with mock.patch.object(whitener, "_whitening", rebalanced):
        train_with_plan(recipe, replace(plan, geometry=geometry), task.splits()["private"], seed)
    return accuracy(recipe.model, task.splits()["public"])


def scores(**changes: float) -> np.ndarray:
    def run(task: str, epsilon: float, seed: int) -> float:
        name = "-".join(f"{key}{value}" for key, value in changes.items()) or "default"
        trial = partial(validation_accuracy, Arm(task, epsilon, "auto"), seed, **changes)
        return saved(f"rule/{task}-{epsilon}/{name}-{seed}", trial)

    seeds = range(TUNING_SEED, TUNING_SEED + SEEDS)
    return np.array([np.mean([run(*setting, seed) for seed in seeds]) for setting in SETTINGS])


def main() -> None:
    default = scores()
    rows = [["default", *(f"{score:.2f}" for score in default)]]
    for name, values in CHANGES.items():
        for value in values:
            rows.append([f"{name} {value:g}", *(f"{x:+.2f}" for x in scores(**{name: value}) - default)])
    print_table(["Rule", *(f"{task}, epsilon {epsilon}" for task, epsilon in SETTINGS)], rows)


if __name__ == "__main__":
    main()
