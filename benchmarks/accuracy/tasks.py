"""The recipes on which geometry is measured. No design here is given public data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from torch import nn, optim
from torch.utils.data import TensorDataset

import noiseplan as npl
from benchmarks.common import pretrained, recipes, scattering
from benchmarks.common.recipes import PRIVATE_RECORDS

Splits = dict[str, TensorDataset]
"""The "private" records, "public" ones that only score rates and settings, and the "test" set."""

MOMENTUM = partial(optim.SGD, momentum=0.9)


@dataclass(frozen=True)
class Task:
    network: Callable[[], nn.Module]
    splits: Callable[[], Splits]
    steps: int
    batch_size: int
    first_rate: float
    """Where the search for a rate starts."""
    optimizer: Callable[..., optim.Optimizer] = field(default=MOMENTUM)
    clip: float = 1.0
    decays: bool = False
    seeds: int = 8
    is_tuned: bool = False
    """`first_rate` is a published optimum for uniform noise, so neither side searches."""

    def recipe(self, rate: float, seed: int = 0, records: int | None = None) -> npl.Recipe:
        torch.manual_seed(seed)
        model = self.network()
        optimizer = self.optimizer([each for each in model.parameters() if each.requires_grad], lr=rate)
        scheduler = optim.lr_scheduler.LambdaLR(optimizer, recipes.flat_then_linear(self.steps))
        sampling = npl.Poisson(batch_size=self.batch_size, records=records or len(self.splits()["private"]))
        settings = {"steps": self.steps, "clip": self.clip, "sampling": sampling}
        return npl.Recipe(
            model, nn.CrossEntropyLoss(), optimizer, scheduler if self.decays else None, **settings
        )


def relu() -> nn.Module:
    return nn.Sequential(nn.Linear(196, 64), nn.ReLU(), nn.Linear(64, 10))


@cache
def few_records() -> Splits:
    splits = recipes.fashion(pooled=True)
    return splits | {"private": TensorDataset(*splits["private"][:1_500])}


@cache
def scattered() -> Splits:
    """The published recipe trains on all 60,000 records. Tuning holds out 10,000, and repeats others."""
    train = scattering.features("train")
    return {
        "private": train,
        "tuning": TensorDataset(*train[torch.arange(len(train)) % PRIVATE_RECORDS]),
        "public": TensorDataset(*train[PRIVATE_RECORDS:]),
        "test": scattering.features("t10k"),
    }


@cache
def whole_images() -> Splits:
    """As the published recipe has them: all 60,000 records, with pixels in [0, 1]."""
    return {
        "private": TensorDataset(*recipes.images("train")),
        "test": TensorDataset(*recipes.images("t10k")),
    }


TASKS = {
    "relu-sgd": Task(relu, recipes.unscaled, 300, 500, 1.0),
    "relu-adam": Task(relu, recipes.unscaled, 300, 500, 0.02, optim.Adam),
    "standardised": Task(recipes.mlp, partial(recipes.fashion, True), 600, 500, 0.25, decays=True),
    "few-records": Task(recipes.mlp, few_records, 100, 150, 0.125, decays=True),
    "cnn": Task(recipes.cnn, partial(recipes.fashion, False), 600, 500, 0.25, decays=True),
    "scattering": Task(partial(nn.Linear, 3_969, 10), scattered, 293, 8_192, 16.0, clip=0.1),
    "published-cnn": Task(recipes.cnn, whole_images, 1_172, 2_048, 4.0, clip=0.1, seeds=3, is_tuned=True),
    "dinov2": Task(partial(nn.Linear, 384, 10), pretrained.dinov2, 200, 500, 0.25, decays=True),
    "minilm": Task(partial(nn.Linear, 384, 26), pretrained.minilm, 200, 500, 1.0, decays=True),
}
