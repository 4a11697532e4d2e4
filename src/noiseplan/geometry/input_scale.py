"""Measures how large a model's inputs are, so that one learning rate suits inputs of any size.

In the first step each record votes for the size of what the first trained layer reads, with a vector of norm
at most 1. The layer is then trained as if its inputs had been divided by the winner. docs/certificate.md has
the proof.

A position that only pads a record has no gradient, and must count for nothing. All the sums are of squares,
so that rounding, which can depend on the batch's size, is never magnified.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from noiseplan.geometry.blocks import Block
from noiseplan.geometry.moments import FAINTEST_GRADIENT
from noiseplan.gradients.factors import Dense, Gradients, Outer
from noiseplan.gradients.operations import is_shard

LARGEST = 14
"""The sizes that can be voted for are the powers of 2 from -LARGEST to LARGEST."""
VOTES = 2 * LARGEST + 1
CLARITY = 16.0
"""The votes get the share of the step at which a batch's stand this many deviations above their noise."""
MOST_SHARE = 0.9
CONVINCING = 4.0
"""In deviations of the noise. A size with fewer votes could be the noise's choice."""
OVERSIZED = 4.0
"""Larger inputs magnify a random start so much that training could not erase it."""
TRAINED_SPECTRUM = 1.5
"""A weight whose strongest direction is this many times a random matrix's has been trained."""
POWER_ITERATIONS = 20


def energies(rows: Outer) -> Dense:
    """For each row, the sums over its positions of |backprop|^2 (|input|^2 / width)^k, for k of 0, 1, 2."""
    backprops, inputs = rows.backprops.square().sum(3), rows.activations.square().mean(3)
    return Dense(torch.stack([backprops, backprops * inputs, backprops * inputs * inputs], 3).sum(2))


def votes_for(powers: Tensor) -> Tensor:
    """A row for each size, given as a power of 2. It splits at most one vote between the two nearest."""
    # Votes fade out below the smallest size, so that round-off votes as zero does: not at all.
    sizes = torch.arange(-LARGEST, LARGEST + 1, device=powers.device)
    return (1 - (powers.clamp(max=LARGEST)[:, None] - sizes).abs()).clamp(min=0).nan_to_num(0)


def elected(votes: Tensor, deviation: float) -> float | None:
    """The size that wins, from the votes' release and its noise's standard deviation. None if in doubt."""
    windows = functional.pad(votes.cpu(), (1, 1)).unfold(0, 3, 1)
    best = int(windows.sum(1).argmax())
    if windows[best].sum() <= CONVINCING * deviation * math.sqrt(3):
        return None
    below, at, above = windows[best].clamp(min=0).tolist()
    return float(2 ** (best - LARGEST + (above - below) / (below + at + above)))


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

    def votes(self, found: Dense, clip: float) -> Tensor:
        """From each record's `energies`."""
        backprops, inputs, squares = found.values[0].unbind(1)
        if self.block.bias is None:  # Zero padding may have backprops, so positions count by their gradients.
            backprops = inputs * (inputs / squares)
        nearness = votes_for((inputs.log2() - backprops.log2()) / 2)
        # A backprop so faint that it may be round-off counts for next to nothing.
        strengths = ((inputs * self.block.width + backprops) / (FAINTEST_GRADIENT * clip) ** 2).clamp(max=1)
        return (nearness * strengths[:, None]).nan_to_num(0).sum(0)

    def learn(self, votes: Tensor, deviation: float) -> float:
        """The size, from the votes' release and the standard deviation of its noise."""
        self.size = size = elected(votes, deviation) or 1.0
        if size <= OVERSIZED:
            return size
        weight: Any = self.weight.detach()
        if not looks_trained(whole := weight.full_tensor() if is_shard(weight) else weight):
            outputs = size * float(whole.float().flatten(1).norm(dim=1).square().mean().sqrt())
            weight.div_(max(1.0, outputs))
        return size

    def rescale(self, gradients: dict[int, Gradients]) -> None:
        """Gives the weight the gradients that it would have on inputs of size 1."""
        found = gradients.get(self.block.weight)
        if self.size and isinstance(found, Outer):
            gradients[self.block.weight] = Outer(found.backprops, found.activations / self.size)
        elif self.size and found:
            gradients[self.block.weight] = Dense(found.dense() / self.size)


def looks_trained(weight: Tensor) -> bool:
    """Independent entries of deviation s have no singular value much over s (sqrt(rows) + sqrt(columns))."""
    if weight.is_meta:
        return False
    matrix = weight.detach().flatten(1).to("cpu", torch.float32)
    matrix = matrix - matrix.mean()
    direction = matrix[matrix.norm(dim=1).argmax()]
    for _ in range(POWER_ITERATIONS):
        direction = functional.normalize(matrix @ direction @ matrix, dim=0)
    edge = matrix.square().mean().sqrt() * sum(size**0.5 for size in matrix.shape)
    return bool((matrix @ direction).norm() > TRAINED_SPECTRUM * edge)
