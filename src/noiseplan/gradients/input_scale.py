"""Measures how large a model's inputs are, so that one learning rate suits inputs of any size.

The first layer's weight gradient is its bias gradient times its input, so their ratio shows the input's size.
In the first step each record votes for that size, with a vector of norm at most 1. The layer is then trained
as if its inputs had been divided by the winner, and its weight multiplied by it.

Like a geometry's moments, a vote must be a function of the record's gradient alone. See docs/certificate.md.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from noiseplan.gradients.factors import Dense, Gradients, Outer
from noiseplan.gradients.geometry.blocks import Block
from noiseplan.gradients.geometry.moments import FAINTEST_GRADIENT

SMALLEST, LARGEST = -14, 2
"""The sizes that can be voted for, as powers of 2. Larger inputs count as the largest: they magnify the
weight's random start, which a slower rate could no longer erase."""
VOTES = LARGEST - SMALLEST + 1
CLARITY = 16.0
"""The votes get the share of the step at which a batch's stand this many deviations above their noise."""
MOST_SHARE = 0.9
CONVINCING = 4.0
"""In deviations of the noise. A size with fewer votes could be the noise's choice."""


@dataclass
class InputScale:
    block: Block
    weight: Tensor
    share: float
    """Of the first step's squared clip."""
    size: float | None = None
    """The root mean square of an input entry. None until the first step is released."""

    @classmethod
    def planned(cls, block: Block, weight: Tensor, deviation: float) -> "InputScale":
        """`deviation` is the first step's noise multiplier over the batch size."""
        return cls(block, weight, min(MOST_SHARE, (CLARITY * deviation) ** 2))

    def votes(self, gradients: dict[int, Gradients], clip: float) -> Tensor:
        """Summed over the records. Each splits at most one vote between the two sizes nearest its own."""
        if self.block.weight not in gradients or self.block.bias not in gradients:
            return torch.zeros(VOTES)
        weight, bias = (_squared_norms(gradients[index]) for index in (self.block.weight, self.block.bias))
        places = ((weight.log2() - bias.log2() - math.log2(self.block.width - 1)) / 2).clamp(
            SMALLEST, LARGEST
        )
        nearness = (1 - (places[:, None] - torch.arange(SMALLEST, LARGEST + 1)).abs()).clamp(min=0)
        # A gradient so faint that rounding decides its ratio counts for next to nothing.
        strengths = ((weight + bias) / (FAINTEST_GRADIENT * clip) ** 2).clamp(max=1)
        return (nearness * strengths[:, None]).nan_to_num(0).sum(0)

    def learn(self, votes: Tensor, deviation: float) -> None:
        """From the votes' release, and the standard deviation of its noise."""
        windows = functional.pad(votes.cpu(), (1, 1)).unfold(0, 3, 1)
        best = int(windows.sum(1).argmax())
        if windows[best].sum() <= CONVINCING * deviation * math.sqrt(3):
            self.size = 1.0
            return
        below, at, above = windows[best].clamp(min=0).tolist()
        self.size = 2 ** (SMALLEST + best + (above - below) / (below + at + above))

    def rescale(self, gradients: dict[int, Gradients]) -> None:
        """Gives the weight the gradients that it would have on inputs of size 1."""
        found = gradients.get(self.block.weight)
        if self.size and isinstance(found, Outer):
            gradients[self.block.weight] = Outer(found.backprops, found.activations / self.size)
        elif self.size and found:
            gradients[self.block.weight] = Dense(found.dense() / self.size)

    @contextmanager
    def rescaled_weight(self) -> Iterator[None]:
        """For one update, the weight that would give the same outputs on inputs of size 1."""
        size = self.size or 1.0
        self.weight.detach().mul_(size)
        try:
            yield
        finally:
            self.weight.detach().div_(size)


def _squared_norms(gradients: Gradients) -> Tensor:
    """Of gradients written out, unless they have one position, so that padding changes nothing."""
    is_exact = isinstance(gradients, Outer) and gradients.backprops.shape[2] == 1
    return (gradients if is_exact else Dense(gradients.dense())).squared_bounds()[0].cpu()
