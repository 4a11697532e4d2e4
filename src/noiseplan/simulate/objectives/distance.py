"""How far apart two final models are, in the objective's own terms."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from noiseplan.simulate.batches import pieces, records_in
from noiseplan.simulate.objectives.kinds import HeldOutLoss, Objective

ROUND_OFF = 100
"""A difference of losses within this many units in the last place is no difference."""


def squared_distance(objective: Objective, first: Tensor, second: Tensor) -> Tensor:
    """e^T W e for each path, where the two ends are x + e and x - e."""
    if not isinstance(objective, HeldOutLoss):
        return ((first - second) / 2).square().sum(1)
    return torch.stack([_excess_loss(objective, *ends) for ends in zip(first, second, strict=True)])


@torch.no_grad()
def _excess_loss(objective: HeldOutLoss, first: Tensor, second: Tensor) -> Tensor:
    """The two models' mean loss, less the loss of their mean output.

    Outputs are averaged, not weights: two runs can reach one function with different weights.
    """
    network, losses = objective.network, first.new_zeros(3)
    for piece in pieces(objective.records, objective.piece_size):
        with network.evaluating():
            ends = [network.outputs(network.split(point), piece[0]) for point in (first, second)]
        found = [network.loss(outputs, piece[1]).sum() for outputs in (*ends, tree_map(_middle, *ends))]
        losses += torch.stack(found) * objective.divisor(piece)
    excess = losses[:2].mean() - losses[2]
    is_round_off = excess.abs() < ROUND_OFF * torch.finfo(excess.dtype).eps * losses[2].abs()
    return excess.masked_fill(is_round_off, 0) / records_in(objective.records)


def _middle(first: object, second: Tensor) -> object:
    return (first + second) / 2 if isinstance(first, Tensor) and first.is_floating_point() else first
