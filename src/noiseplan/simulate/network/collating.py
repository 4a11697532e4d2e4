"""For batches whose rows are not what each record is alone, as with offsets or left padding.

Each is collated when it is run.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor, nn

from noiseplan.simulate.batches import Batch, Read
from noiseplan.simulate.network.functional import ModelCall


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


def collated_loss(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The loss of what `Collating` returns."""

    def of_pair(pair: tuple[Any, Any], _: object) -> Tensor:
        return loss(*pair)

    of_pair.reduction = getattr(loss, "reduction", "mean")  # type: ignore[attr-defined]
    return of_pair
