"""The whole job on scikit-learn's digits: design on public records, train privately, and test."""

from dataclasses import dataclass

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from noiseplan.integrations.opacus import make_private
from noiseplan.models.recipe import Recipe
from noiseplan.planner import design
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import FixedOrder
from noiseplan.progress import meter

RECORDS = {"public": 500, "private": 1_000, "test": 297}
SAMPLING = FixedOrder(batch_size=40, records=RECORDS["private"])
BUDGET = Budget(epsilon=2, delta=1e-5)
STEPS = 100
LEARNING_RATE = 0.03
"""The best rate for uniform noise, judged on the public records."""
TRAINING_RUNS = 8


@dataclass(frozen=True)
class DemoResult:
    plan: Plan
    uniform_plan: Plan
    accuracy: list[float]
    uniform_accuracy: list[float]
    learning_rate: float
    uniform_learning_rate: float
    records: dict[str, int]


def run(progress: bool) -> DemoResult:
    data = split_digits()
    model, optimizer = classifier(LEARNING_RATE)
    recipe = Recipe(
        model,
        nn.CrossEntropyLoss(),
        optimizer,
        public_data=data["public"],
        steps=STEPS,
        clip=1.0,
        sampling=SAMPLING,
    )
    plans = design(recipe, BUDGET, progress=progress), design(recipe, BUDGET, "uniform")
    rates = [LEARNING_RATE * plan.lr_scale for plan in plans]
    accuracies: list[list[float]] = [[], []]
    with meter(progress) as bar:
        bar.stage("training", total=len(plans) * TRAINING_RUNS)
        for _ in range(TRAINING_RUNS):
            for plan, rate, found in zip(plans, rates, accuracies, strict=True):
                found.append(accuracy_after_training(plan, rate, data["private"], data["test"]))
                bar.advance(1)
    return DemoResult(*plans, accuracies[0], accuracies[1], rates[0], rates[1], dict(RECORDS))


def split_digits() -> dict[str, TensorDataset]:
    pixels, labels = (torch.tensor(part) for part in load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0), device="cpu")
    rows = dict(zip(RECORDS, order.split(list(RECORDS.values())), strict=True))
    pixels = ((pixels - pixels[rows["public"]].mean(0)) / 8).float()
    return {name: TensorDataset(pixels[part], labels[part]) for name, part in rows.items()}


def classifier(rate: float) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = nn.Linear(64, 10)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model, torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9)


def accuracy_after_training(plan: Plan, rate: float, private: TensorDataset, test: TensorDataset) -> float:
    model, optimizer, loader = make_private(plan, *classifier(rate), private)
    for inputs, targets in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    pixels, labels = test.tensors
    with torch.no_grad():
        return float((model(pixels).argmax(1) == labels).float().mean())
