"""What each record tells of a layer's strong input directions, bounded so that it can be released.

A record whose gradient is the matrix g gives g^T g / |g|^2. Its trace is 1, so its Frobenius norm is at most
1, and still so after multiplying by orthonormal probes. For one input a, it is a a^T / |a|^2. It depends on
the record's own gradient alone, so positions that only pad a sequence add nothing to it.
"""

import torch
from torch import Tensor

from noiseplan.gradients.factors import Dense, Outer

SMALLEST_SQUARE = 1e-20
"""Smaller gradients give less than a whole moment: far above underflow, where a norm could be too low."""
MOST_CANCELLATION = 1e-3
"""So do sums whose terms cancel to this share of their square, where rounding would be magnified."""


def summed_moments(gradients: Dense | Outer, width: int, probes: Tensor | None) -> Tensor:
    """Over the records, times `probes` if there are any: (paths, width, probes)."""
    if isinstance(gradients, Dense):
        left = right = _unit_rows(gradients.values)[0].unflatten(2, (-1, width)).flatten(1, 2)
    else:
        inputs, mixing = _normalised(gradients)
        left = inputs.flatten(1, 2)
        right = (mixing * inputs if inputs.shape[2] == 1 else mixing @ inputs).flatten(1, 2)
    return left.mT @ (right if probes is None else right @ probes)


def _normalised(gradients: Outer) -> tuple[Tensor, Tensor]:
    """Unit inputs V, and for each record the matrix G over its positions for which the moment is V^T G V."""
    inputs, lengths = _unit_rows(gradients.activations)
    backprops, sizes = _unit_rows(gradients.backprops)
    terms = (sizes * lengths).nan_to_num(0, 0)
    backprops = backprops * (terms / terms.sum(2, keepdim=True).clamp(min=SMALLEST_SQUARE))
    squares = Outer(backprops, inputs).squared_bounds().clamp(min=MOST_CANCELLATION)
    return inputs, backprops @ backprops.mT / squares[..., None, None]


def _unit_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Rows of norm at most 1, and their norms before. A row that is tiny or not finite has a norm of zero."""
    squares = Dense(rows).squared_bounds().unsqueeze(-1)
    lengths = squares.clamp(min=SMALLEST_SQUARE).sqrt()
    if not (is_finite := squares.isfinite()).all():
        rows, lengths = rows.where(is_finite, 0), lengths.where(is_finite, 1)
    return rows / lengths, torch.where(is_finite & (squares > SMALLEST_SQUARE), lengths, 0)
