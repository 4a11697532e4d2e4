"""The four tasks of Biccari and Song as recipes, built from an independent NumPy implementation of them."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

import noiseplan as npl


def load_reference(path: Path) -> ModuleType:
    """The module at `path`: it has make(name, seed), pb_amd(task, rho, noise), PATHS and FLOOR."""
    specification = importlib.util.spec_from_file_location("paper_tasks", path)
    module = sys.modules["paper_tasks"] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def logistic_loss(scores: torch.Tensor, signs: torch.Tensor) -> torch.Tensor:
    return nn.functional.softplus(-scores.squeeze(1) * signs).mean()


def as_recipe(task: Any) -> npl.Recipe:
    """The task's start, rates and public records. Its private and test records are not read."""
    features, labels = (torch.tensor(part) for part in task.public)
    if hasattr(task.model, "split"):
        layers = []
        for matrix in task.model.split(task.start[None]):
            weights = torch.tensor(matrix[0], dtype=torch.float32)
            layer = nn.Linear(len(weights) - 1, weights.shape[1])
            layer.load_state_dict({"weight": weights[:-1].T, "bias": weights[-1]})
            layers.append(layer)
        model, loss = nn.Sequential(layers[0], nn.Softplus(), layers[1]), nn.CrossEntropyLoss()
    else:
        model, loss, labels = nn.Linear(len(task.start), 1, bias=False), logistic_loss, labels.float()
        model.load_state_dict({"weight": torch.tensor(task.start[None])})
    rates = task.rates.tolist()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, weight_decay=task.decay)
    return npl.Recipe(
        model,
        loss,
        optimizer,
        torch.optim.lr_scheduler.LambdaLR(optimizer, rates.__getitem__),
        public_data=TensorDataset(features.float(), labels),
        steps=len(rates),
        clip=task.clip,
        sampling=npl.AnyBatches(batch_size=task.batches.shape[1]),
        smooth_clip=True,
    )
