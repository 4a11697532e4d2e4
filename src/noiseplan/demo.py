"""One call of `fit` on scikit-learn's digits, against Opacus with a tuned rate and clip."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product, repeat

import numpy as np
import torch
from opacus import PrivacyEngine
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from noiseplan.advice.fitting import defaults
from noiseplan.advice.fitting.fit import fit
from noiseplan.allocate.response import Array
from noiseplan.allocate.selection.intervals import Estimate, student
from noiseplan.descriptions.recipe import Recipe
from noiseplan.planner import design
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import Poisson
from noiseplan.progress import meter
from noiseplan.threads import one_thread

FOLDS, TESTED = 4, 400
RECORDS = {"public": 0, "private": (FOLDS - 1) * TESTED, "validation": 197, "test": FOLDS * TESTED}
"""Each fold is tested in turn, on models that the other folds trained."""
EPSILON, DELTA = 4, 1e-5
SAMPLING, EPOCHS = Poisson(batch_size=150, records=RECORDS["private"]), defaults.MOST_EPOCHS
"""Opacus's: the batch nearest to fit's that divides the records, as its loader needs."""
STRIDES, CLIPS = (0.08, 0.12, 0.17, 0.25, 0.36), (1.0, 4.0)
"""Opacus tries each clip with each rate, which is a stride over the clip."""
TUNING_RUNS, TRAINING_RUNS = 4, 12

Trainer = Callable[[TensorDataset], nn.Module]


@dataclass(frozen=True)
class DemoResult:
    """What is called uniform is Opacus's. Accuracies are on the test records, one for each run."""

    plan: Plan
    uniform_plan: Plan
    accuracy: list[float]
    uniform_accuracy: list[float]
    learning_rate: float | None
    uniform_learning_rate: float
    records: dict[str, int]
    gain: Estimate
    """In accuracy. Its interval covers the luck of the runs and of the test records."""


@one_thread()
def run(progress: bool) -> DemoResult:
    folds, validation = split_digits()
    plans = []

    def with_fit(private: TensorDataset) -> nn.Module:
        model = classifier()
        plans.append(fit(model, private, nn.CrossEntropyLoss(), epsilon=EPSILON, delta=DELTA, progress=False))
        return model

    uniform = design(stock_recipe(STRIDES[0], 1.0), Budget(epsilon=EPSILON, delta=DELTA), "uniform")
    grid = [(stride / clip, clip) for stride, clip in product(STRIDES, CLIPS)]
    with meter(progress) as bar:
        bar.stage("training", total=len(grid) * TUNING_RUNS + 2 * len(folds) * TRAINING_RUNS)

        def marks(train: Trainer, private: TensorDataset, scored: TensorDataset, runs: int) -> Array:
            """1 for each right answer, as (runs, records)."""
            (pixels, labels), found = scored.tensors, []
            for _ in range(runs):
                found.append((train(private).eval()(pixels).argmax(1) == labels).numpy())
                bar.advance(1)
            return np.array(found, dtype=float)

        def tried(settings: tuple[float, float]) -> float:
            return marks(
                partial(with_opacus, uniform, *settings), folds[0][0], validation, TUNING_RUNS
            ).mean()

        rate, clip = max(grid, key=tried)
        ours, theirs = (
            np.hstack([marks(train, *fold, TRAINING_RUNS) for fold in folds])
            for train in (with_fit, partial(with_opacus, uniform, rate, clip))
        )
    return DemoResult(
        plan=plans[0],
        uniform_plan=replace(uniform, clip=clip),
        accuracy=ours.mean(1).tolist(),
        uniform_accuracy=theirs.mean(1).tolist(),
        learning_rate=plans[0].learning_rate,
        uniform_learning_rate=rate,
        records=dict(RECORDS),
        gain=student(ours - theirs),
    )


def split_digits() -> tuple[list[tuple[TensorDataset, TensorDataset]], TensorDataset]:
    """Each fold's private and test records, and the validation records."""
    pixels, labels = (torch.tensor(part) for part in load_digits(return_X_y=True))
    # Each image is centred on its own mean, since a mean over the records would cost privacy.
    pixels = ((pixels - pixels.mean(1, keepdim=True)) / 8).float().view(-1, 1, 8, 8)
    *parts, left = torch.randperm(
        len(labels), generator=torch.Generator().manual_seed(0), device="cpu"
    ).split(TESTED)

    def records(rows: torch.Tensor) -> TensorDataset:
        return TensorDataset(pixels[rows], labels[rows])

    folds = [(records(torch.cat(parts[:k] + parts[k + 1 :])), records(parts[k])) for k in range(FOLDS)]
    return folds, records(left)


def classifier() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def stock_recipe(rate: float, clip: float) -> Recipe:
    """With fit's momentum and schedule."""
    optimizer = torch.optim.SGD((model := classifier()).parameters(), rate)
    return defaults.scheduled(
        Recipe(model, nn.CrossEntropyLoss(), optimizer, epochs=EPOCHS, clip=clip, sampling=SAMPLING)
    )


def with_opacus(uniform: Plan, rate: float, clip: float, private: TensorDataset) -> nn.Module:
    """Stock Opacus, at the multiplier that our accountant allows: its own would ask for more noise."""
    recipe = stock_recipe(rate, clip)
    assert recipe.scheduler
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Secure RNG turned off|Full backward hook is firing")
        model, optimizer, loader = PrivacyEngine().make_private(
            module=recipe.model,
            optimizer=recipe.optimizer,
            data_loader=DataLoader(private, SAMPLING.batch_size),
            noise_multiplier=float(uniform.noise_multipliers[0]),
            max_grad_norm=clip,
        )
        for inputs, targets in chain.from_iterable(repeat(loader, EPOCHS)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
            recipe.scheduler.step()
    return model
