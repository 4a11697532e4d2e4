"""For batches with no row for each record, such as flat ids with offsets: each is collated when it is run."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from noiseplan.simulate.batches import Batch
from noiseplan.simulate.network.functional import ModelCall


class Collating(nn.Module):
    """Takes the numbers of records, and returns the model's outputs on them with their targets."""

    def __init__(self, model: nn.Module, read: Callable[[list[int]], Batch]) -> None:
        super().__init__()
        self.model, self.training = model, model.training
        self.read = lambda rows: read(rows)  # A copy of the model shares a function, and so the records.

    def forward(self, rows: Tensor) -> tuple[Any, Any]:
        inputs, targets = self.read(rows.tolist())
        return ModelCall(self.model)(inputs), targets


def collated_loss(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The loss of what `Collating` returns."""

    def of_pair(pair: tuple[Any, Any], _: object) -> Tensor:
        return loss(*pair)

    of_pair.reduction = getattr(loss, "reduction", "mean")  # type: ignore[attr-defined]
    return of_pair
