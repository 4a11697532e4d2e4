"""Holds a private arm to a loop over single records, so that none is fast by clipping wrongly."""

import torch
from torch import Tensor, nn

from benchmarks.speed.large_models.arms import ARMS, CLIP, Setup
from benchmarks.speed.large_models.rows import Row


def clipping_error(arm: str, row: Row, device: torch.device) -> float:
    """Of a tiny model's first clipped sum, relative to the loop's. A run with no loss shows the noise."""
    row, releases = row.tiny(), []
    for weight in (1.0, 0.0):
        model = without_dropout(row.model(device))
        training = ARMS[arm](Setup(row, device, check_weight=weight), model, row.data())
        batches = training.batches(device)
        training.step(batch := next(batches))
        batches.close()
        releases.append(row.batch_size * flat([p.grad for p in trained(model)]))
    model, expected = without_dropout(row.model(device)), torch.zeros_like(releases[0])
    for record in range(row.batch_size):
        loss = model(**{name: values[record, None] for name, values in batch.items()}).loss
        gradient = flat(torch.autograd.grad(loss, trained(model)))
        expected += gradient / (gradient.norm() / CLIP).clamp(min=1)
    return float((releases[0] - releases[1] - expected).norm() / expected.norm())


def without_dropout(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def trained(model: nn.Module) -> list[Tensor]:
    return [p for p in model.parameters() if p.requires_grad]


def flat(parts: list[Tensor] | tuple[Tensor, ...]) -> Tensor:
    return torch.cat([part.flatten() for part in parts])
