"""Does the advice cost accuracy? `auto` with no public data, at uniform noise's best rate times `lr_scale`.

    python -m benchmarks.accuracy.advice [--epsilon 2 ...] [--seeds 8]

Every run is saved, so a stopped benchmark resumes. Rates are tuned on records that are not the test set.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import nn, optim
from torch.utils.data import TensorDataset

import noiseplan as npl
from benchmarks.common.recipes import DELTA, PLAIN, PRIVATE_RECORDS, unscaled
from benchmarks.common.results import FOLDER, interval, print_table, saved
from benchmarks.common.training import accuracy, train_with_plan

STEPS, BATCH = 300, 500
SAMPLINGS = {"Poisson": npl.Poisson, "FixedOrder": npl.FixedOrder}
OPTIMIZERS: dict[str, tuple[Callable[..., optim.Optimizer], float]] = {
    "SGD": (optim.SGD, 4.0),
    "Momentum": (partial(optim.SGD, momentum=0.9), 0.5),
    "Adam": (optim.Adam, 0.02),
    "AdamW": (optim.AdamW, 0.02),
    "RMSprop": (optim.RMSprop, 0.01),
}
"""Each with torch's defaults, and the rate at which its search starts."""
TUNING_SEEDS = (100, 101)


@dataclass(frozen=True)
class Setting:
    epsilon: float
    sampling: str
    optimizer: str

    @property
    def name(self) -> str:
        return f"advice/{self.epsilon:g}-{self.sampling}-{self.optimizer}"

    def recipe(self, rate: float, seed: int = 0) -> npl.Recipe:
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(196, 64), nn.ReLU(), nn.Linear(64, 10))
        optimizer = OPTIMIZERS[self.optimizer][0](model.parameters(), lr=rate)
        sampling = SAMPLINGS[self.sampling](batch_size=BATCH, records=PRIVATE_RECORDS)
        return npl.Recipe(model, nn.CrossEntropyLoss(), optimizer, steps=STEPS, clip=1.0, sampling=sampling)

    def plan(self, label: str, method: str, rate: float, public: TensorDataset | None = None) -> npl.Plan:
        path = FOLDER / self.name / label / "plan.json"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            recipe = replace(self.recipe(rate), public_data=public)
            npl.design(recipe, npl.Budget(epsilon=self.epsilon, delta=DELTA), method, options=PLAIN).save(
                path
            )
        return npl.Plan.load(path)

    def accuracies(self, plan: npl.Plan, rate: float, seeds: tuple[int, ...], scored: str) -> np.ndarray:
        """Seeds pair runs: one sets the first weights, the sampler and the noise."""

        def run(seed: int) -> float:
            recipe = self.recipe(rate, seed)
            train_with_plan(recipe, plan, unscaled()["private"], seed)
            return accuracy(recipe.model, unscaled()[scored])

        name = f"{self.name}/{plan.fingerprint[:12]}/{scored}-{rate:.3g}"
        return np.array([saved(f"{name}-{seed}", partial(run, seed)) for seed in seeds])

    @property
    def uniform(self) -> npl.Plan:
        return self.plan("uniform", "uniform", OPTIMIZERS[self.optimizer][1])

    def best_rate(self) -> float:
        """Uniform noise's: walk by factors of two until the best is inside, then try the rates halfway."""
        plan, start = self.uniform, OPTIMIZERS[self.optimizer][1]

        def rate(rung: int) -> float:
            return float(f"{start * 2 ** (rung / 2):.2g}")

        def best(*rungs: int) -> int:
            return max(
                rungs, key=lambda rung: self.accuracies(plan, rate(rung), TUNING_SEEDS, "public").mean()
            )

        centre = 0
        while (found := best(centre, centre - 2, centre + 2)) != centre:
            centre = found
        return rate(best(centre, centre - 1, centre + 1))

    def row(self, seeds: tuple[int, ...], public: bool = False) -> list[object]:
        rate = self.best_rate()
        plan = self.plan(
            "public" if public else "auto", "auto", rate, unscaled()["public"] if public else None
        )
        uniform = self.accuracies(self.uniform, rate, seeds, "test")
        advised = self.accuracies(plan, rate * plan.lr_scale, seeds, "test")
        optimizer = self.optimizer + ", public data" * public
        figures = interval(uniform), interval(advised), interval(advised - uniform, sign="+")
        setting = f"{self.epsilon:g}", self.sampling, optimizer, f"{rate:g}"
        return [*setting, plan.bands, f"{plan.lr_scale:g}", *figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epsilon", type=float, nargs="+", default=[2])
    parser.add_argument("--seeds", type=int, default=8)
    arguments = parser.parse_args()
    seeds = tuple(range(arguments.seeds))
    settings = [
        Setting(epsilon, sampling, optimizer)
        for epsilon in arguments.epsilon
        for sampling in SAMPLINGS
        for optimizer in OPTIMIZERS
    ]
    rows = [setting.row(seeds) for setting in settings]
    rows.append(Setting(arguments.epsilon[0], "Poisson", "Adam").row(seeds, public=True))
    header = ["Epsilon", "Sampling", "Optimizer", "Uniform's rate", "Bands", "`lr_scale`"]
    print_table([*header, "Uniform", "`auto`", "Gain"], rows)


if __name__ == "__main__":
    main()
