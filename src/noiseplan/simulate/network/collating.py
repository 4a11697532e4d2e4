"""For batches whose rows are not what each record is alone, as with offsets or left padding.

Each is collated when it is run.
"""

from functools import cache
from typing import Any

from torch import Tensor, nn

from noiseplan.simulate.batches import Batch, Read
from noiseplan.simulate.network.functional import Loss, ModelCall


class Collating(nn.Module):
    """Takes the numbers of records, or their batch, and returns the model's outputs with the targets."""

    def __init__(self, model: nn.Module, read: Read, alone: Read) -> None:
        super().__init__()
        self.model, self.training = model, model.training
        self.read = lambda rows: read(rows)  # A copy of the model shares a function, and so the records.
        self.alone = cache(lambda row: alone([row]))

    def forward(self, rows: Tensor | Batch) -> tuple[Any, Any]:
        inputs, targets = self.read(rows.tolist()) if isinstance(rows, Tensor) else rows
        return ModelCall(self.model)(inputs), targets


def collated_loss(loss: Loss) -> Loss:
    """The loss of what `Collating` returns."""
    return lambda pair, _: loss(*pair)
