"""Plans, models and loops that the integration tests share."""

import os
import re
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import noiseplan
from noiseplan.integrations.opacus import make_private
from noiseplan.privacy.sampling import AnyBatches, FixedOrder, Poisson
from noiseplan.training.state.checkpoint import checksum

from .plans import plan_of

TEST_DEVICE = torch.device(os.environ.get("NOISEPLAN_TEST_DEVICE", "cpu"))
"""Of the tests that benchmarks/speed/on_device.py runs."""
SAMPLINGS = {
    "any": (AnyBatches(batch_size=4), 1),
    "fixed": (FixedOrder(batch_size=4, records=18), 1),
    "poisson": (Poisson(batch_size=4, records=18), 1),
    "fixed-correlated": (FixedOrder(batch_size=4, records=18), 4),
    "poisson-correlated": (Poisson(batch_size=4, records=18), 3),
}


def named_plan(name, steps=9, **options):
    sampling, bands = SAMPLINGS[name]
    return plan_of(sampling, steps, bands, **options)


def flat(model):
    return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad]).double().numpy()


def release(model, plan):
    """The noisy sum that the latest step handed to the optimizer."""
    gradients = [p.grad.flatten() for p in model.parameters() if p.requires_grad]
    return torch.cat(gradients).cpu().double().numpy() * plan.sampling.batch_size


def numbered(records):
    return TensorDataset(torch.zeros(records, 1), torch.arange(records))


def noise_only(
    plan, width=20_000, records=18, dtype=torch.float32, wrap=lambda model: model, dataset=None, **options
):
    """A run whose gradients are all zero, so that its weights move by the noise alone."""
    model = nn.Linear(1, width, bias=False, dtype=dtype)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    return make_private(plan, wrap(model), optimizer, dataset or numbered(records), **options)


def observe(plan, model, optimizer, loader, until=None):
    """Trains a noise_only run. Returns each update's noise, read from the weights, and its records."""
    noises, batches, records = [], [], []
    if until == 0:
        return noises, batches
    for inputs, numbers in loader:
        before = flat(model)
        optimizer.zero_grad()
        model(inputs.to(next(model.parameters()).dtype)).mean().backward()
        optimizer.step()
        records += numbers.tolist()
        if not np.array_equal(flat(model), before):
            noises.append((before - flat(model)) * plan.sampling.batch_size)
            batches.append(records)
            records = []
        if len(noises) == until:
            break
    return noises, batches


def classifier(plan, records=18, optimizer=torch.optim.SGD, wrap=lambda model: model, **options):
    torch.manual_seed(0)
    dataset = TensorDataset(torch.randn(records, 5), torch.randint(3, (records,)))
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
    return make_private(plan, wrap(model), optimizer(model.parameters(), lr=0.1), dataset, **options)


def train_step(model, optimizer, batch):
    inputs, targets = batch
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), targets).backward()
    optimizer.step()


class Composed(nn.Module):
    """A model made of named parts and a function of them."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def accuracy_of_example(name, monkeypatch, capsys):
    """Runs a script of examples/ to the end of its plan, with uniform noise, which is quick to design."""
    monkeypatch.setitem(vars(noiseplan), "design", partial(noiseplan.design, method="uniform"))
    runpy.run_path(Path(__file__).parents[2] / "examples" / name, run_name="__main__")
    return float(re.search(r"Accuracy ([\d.]+)% after (\d+) of \2 steps", capsys.readouterr().out)[1])


def resealed(state):
    """After an edit that is to get past the checksum."""
    entry = state.get("noiseplan", {})
    entry["checksum"] = checksum({key: value for key, value in entry.items() if key != "checksum"})
    return state
