"""The whole job on scikit-learn's digits: design with no data, then train with the plan and with Opacus."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from opacus import PrivacyEngine
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, TensorDataset

from noiseplan.allocate.response import Array
from noiseplan.allocate.selection.intervals import Estimate, student
from noiseplan.integrations.opacus import make_private
from noiseplan.models.recipe import Recipe
from noiseplan.planner import design
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import Poisson
from noiseplan.progress import meter
from noiseplan.threads import one_thread

RECORDS = {"public": 0, "private": 1_200, "validation": 200, "test": 397}
SAMPLING = Poisson(batch_size=200, records=RECORDS["private"])
BUDGET = Budget(epsilon=2, delta=1e-5)
STEPS, CLIP = 48, 1.0
RATES = (1.5, 2.5, 4.0, 6.0, 10.0, 16.0)
"""Each side tries them all, and keeps the one that is most accurate on the validation records."""
TUNING_RUNS, TRAINING_RUNS = 3, 16

Trainer = Callable[[float], nn.Module]
"""From a learning rate to a model trained with fresh batches and noise."""


@dataclass(frozen=True)
class DemoResult:
    """What is called uniform is Opacus's. Accuracies are on the test records, one for each run."""

    plan: Plan
    uniform_plan: Plan
    accuracy: list[float]
    uniform_accuracy: list[float]
    learning_rate: float
    uniform_learning_rate: float
    records: dict[str, int]
    gain: Estimate
    """In accuracy. Its interval covers the luck of the runs and of the test records."""


@one_thread()
def run(progress: bool) -> DemoResult:
    data = split_digits()
    model, optimizer = classifier(RATES[len(RATES) // 2])
    recipe = Recipe(model, nn.CrossEntropyLoss(), optimizer, steps=STEPS, clip=CLIP, sampling=SAMPLING)
    plan, uniform = design(recipe, BUDGET), design(recipe, BUDGET, "uniform")
    trainers = partial(with_plan, plan, data["private"]), partial(with_opacus, uniform, data["private"])
    with meter(progress) as bar:
        bar.stage("training", total=len(trainers) * (len(RATES) * TUNING_RUNS + TRAINING_RUNS))

        def marks(train: Trainer, rate: float, runs: int, part: str) -> Array:
            """1 for each right answer, as (runs, records)."""
            (pixels, labels), found = data[part].tensors, []
            for _ in range(runs):
                found.append((train(rate).eval()(pixels).argmax(1) == labels).numpy())
                bar.advance(1)
            return np.array(found, dtype=float)

        def tuned(train: Trainer) -> tuple[float, Array]:
            best = max(RATES, key=lambda rate: marks(train, rate, TUNING_RUNS, "validation").mean())
            return best, marks(train, best, TRAINING_RUNS, "test")

        (rate, ours), (uniform_rate, theirs) = map(tuned, trainers)
    accuracies = ours.mean(1).tolist(), theirs.mean(1).tolist()
    return DemoResult(plan, uniform, *accuracies, rate, uniform_rate, dict(RECORDS), student(ours - theirs))


def split_digits() -> dict[str, TensorDataset]:
    pixels, labels = (torch.tensor(part) for part in load_digits(return_X_y=True))
    # Each image is centred on its own mean, since a mean over the records would cost privacy.
    pixels = ((pixels - pixels.mean(1, keepdim=True)) / 16).float()
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0), device="cpu")
    rows = zip(RECORDS, order.split(list(RECORDS.values())), strict=True)
    return {name: TensorDataset(pixels[part], labels[part]) for name, part in rows}


def classifier(rate: float) -> tuple[nn.Module, Optimizer]:
    model = nn.Linear(64, 10)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model, torch.optim.SGD(model.parameters(), lr=rate)


def with_plan(plan: Plan, private: TensorDataset, rate: float) -> nn.Module:
    return _trained(*make_private(plan, *classifier(rate), private))


def with_opacus(uniform: Plan, private: TensorDataset, rate: float) -> nn.Module:
    """Stock Opacus, at the multiplier that our accountant allows: its own would ask for more noise."""
    model, optimizer = classifier(rate)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Secure RNG turned off|Full backward hook is firing")
        model, optimizer, loader = PrivacyEngine().make_private(
            module=model,
            optimizer=optimizer,
            data_loader=DataLoader(private, SAMPLING.batch_size),
            noise_multiplier=float(uniform.noise_multipliers[0]),
            max_grad_norm=CLIP,
            poisson_sampling=True,
        )
        return _trained(model, optimizer, (batch for _ in range(STEPS // len(loader)) for batch in loader))


def _trained(model: nn.Module, optimizer: Optimizer, batches: Iterable[tuple[Tensor, Tensor]]) -> nn.Module:
    for inputs, targets in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    return model
