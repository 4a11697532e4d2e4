"""Turns the gradients of rows into those of units, each the mean over its own consecutive rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from noiseplan.gradients.factors import Dense, Gradients, Tied


def by_unit(gradients: Gradients, sizes: Sequence[int]) -> Gradients:
    """`sizes` has each unit's count of rows. Factors stay factors: a unit's positions are all its rows'."""
    if max(sizes, default=1) == 1:
        return gradients
    if isinstance(gradients, Dense):
        return Dense(_means(gradients.values, sizes))
    assert not isinstance(gradients, Tied)  # Only `combine` makes one, from uses that are by unit already.
    joined: dict[str, Any] = {
        name: _side_by_side(factor, sizes)
        for name, factor in vars(gradients).items()
        if isinstance(factor, Tensor)
    }
    counts = gradients.backprops.new_tensor(sizes)[:, None, None]
    return replace(gradients, **joined | {"backprops": joined["backprops"] / counts})


def _means(values: Tensor, sizes: Sequence[int]) -> Tensor:
    # Not a product with a matrix of weights, through whose zeros one unit's NaN would reach the others.
    counts = torch.tensor(sizes, device=values.device)
    sums = values.new_zeros(len(values), len(sizes), values.shape[2])
    return sums.index_add_(1, torch.repeat_interleave(counts), values).div_(counts[:, None])


def _side_by_side(factor: Tensor, sizes: Sequence[int]) -> Tensor:
    """From (paths, rows, positions, ...) to (paths, units, more positions, ...), padded with zeros."""
    if min(sizes) == max(sizes):
        return factor.unflatten(1, (len(sizes), -1)).flatten(2, 3)
    units = factor.movedim(0, -1).split(list(sizes))
    return pad_sequence(list(units), batch_first=True).movedim(-1, 0).flatten(2, 3)
