"""The strong directions of a layer's public inputs, from which its whitening can start."""

import torch
from torch import Tensor

from noiseplan.geometry.blocks import Block
from noiseplan.privacy.geometry import Direction

DOMINANT = 0.5
"""Of the moment's trace. Damping weaker directions exactly slows learning along them, and can cost points."""
MOST_DIRECTIONS, INPUTS_A_DIRECTION = 32, 16
"""For federated rounds, which gain from the weaker directions too."""
WIDEST_KNOWN = 256
"""Among more inputs, those directions hold nearly all the signal: damping them cost 8 points on MNIST."""
WEAKEST = 0.1
"""Of the mean eigenvalue. A fainter direction is as good as absent, and is not worth storing."""
MIXES = 4
"""Random sums of a record's positions, which stand in for all of them."""
DIGITS = 5


def samples_of(block: Block, inputs: Tensor) -> Tensor:
    """Rows r, such that the mean of r^T r is about the mean of the moments that training would release.

    `inputs` has the shape (records, positions, inputs to one output unit).
    """
    patches = block.with_bias_input(inputs).cpu().float()
    signs = torch.randn(len(patches), MIXES, patches.shape[1], device="cpu").sign()
    mixes = signs @ patches / torch.linalg.matrix_norm(patches, keepdim=True)
    return mixes.flatten(0, 1).nan_to_num(0, 0, 0)


def for_training(samples: Tensor) -> tuple[Direction, ...]:
    """The one direction, if any, that is stronger than all the others together."""
    return tuple(each for each in _strongest(samples, 1) if each.strength > DOMINANT)


def for_rounds(samples: Tensor, public_inputs: int) -> tuple[Direction, ...]:
    """As many as so many public inputs can show."""
    count = min(MOST_DIRECTIONS, public_inputs // INPUTS_A_DIRECTION)
    return _strongest(samples, count) if samples.shape[1] <= WIDEST_KNOWN + 1 else ()


def _strongest(samples: Tensor, count: int) -> tuple[Direction, ...]:
    """Up to so many, strongest first."""
    _, sizes, vectors = torch.svd_lowrank(samples, min(max(8, 2 * count), *samples.shape))
    strengths = (sizes[:count].square() / samples.square().sum()).clamp(max=1).tolist()
    rows = vectors.T[:count].double().round(decimals=DIGITS).tolist()
    return tuple(
        Direction(strength=strength, vector=tuple(vector))
        for strength, vector in zip(strengths, rows, strict=True)
        if strength > WEAKEST / len(vectors)
    )
