"""Multiplies by one layer's whitening P, in the gradients' own type and with the bias kept apart.

Its rounding changes a gradient before the norm is taken, and so has no part in the bound.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from noiseplan.geometry.blocks import Block
from noiseplan.geometry.whitener import Whitener
from noiseplan.gradients.factors import Dense, Gradients, Outer
from noiseplan.gradients.products import ALIGNMENT, wide_product


class AppliedWhitening:
    """rows @ P = boost rows + (rows @ forth) @ back^T. It lasts until the next refresh.

    Tensors start with an axis of paths. A real run has one path, and works in place to spare a copy.
    """

    def __init__(self, block: Block, whitener: Whitener, *, is_simulated: bool) -> None:
        self._block, self.directions, self._spread = block, whitener.directions, whitener.spread()
        self._boost = whitener.boost if is_simulated else float(whitener.boost)
        back = whitener.directions * (whitener.shrinks - 1) * whitener.boost
        self._matrices = functional.pad(torch.stack([self.directions, back]), (0, -back.shape[2] % ALIGNMENT))
        self._cast: dict[object, Tensor] = {}

    def whitened(self, gradients: dict[int, Gradients]) -> dict[int, Gradients]:
        """The layer's own. A real run's written weight gradient is overwritten."""
        block, weight = self._block, gradients[self._block.weight]
        if isinstance(weight, Outer):  # The bias has the same backprops, and an input of 1.
            rows, column = self._product(weight.activations.flatten(1, 2), None, overwrites=False)
            paths, (records, positions) = len(rows), weight.backprops.shape[1:3]
            found: list[Gradients] = [Outer(weight.backprops, rows.unflatten(1, (records, positions)))]
            if column is not None:
                backprops = weight.backprops.expand(paths, -1, -1, -1).flatten(0, 1)
                biases = wide_product(column.reshape(-1, 1, positions), backprops)
                found.append(Dense(biases.view(paths, records, -1)))
        else:
            values = weight.dense()
            rows = values.unflatten(2, (block.outputs, -1)).flatten(1, 2)
            bias = None if block.bias is None else gradients[block.bias].dense().flatten(1).to(values)
            pair = self._product(rows, bias, overwrites=True)
            found = [Dense(x.reshape(len(x), values.shape[1], -1)) for x in pair if x is not None]
        return dict(zip(block.positions, found, strict=True))

    def restore(self, release: Sequence[Tensor]) -> None:
        """release @ P, in place, scaled to carry as much noise as before, so that the same rate suits."""
        block = self._block
        weight = release[block.weight].unflatten(1, (-1, block.width - (block.bias is not None)))
        bias = None if block.bias is None else release[block.bias]
        rows, column = self._product(weight, bias, overwrites=True)
        torch.div(rows, self._spread, out=weight)
        if bias is not None and column is not None:
            torch.div(column, self._spread, out=bias.unsqueeze(2))

    def _product(self, rows: Tensor, bias: Tensor | None, overwrites: bool) -> tuple[Tensor, Tensor | None]:
        """The weight's columns and the bias's, from the same. A `bias` of None stands for ones."""
        if (key := (rows.dtype, rows.device)) not in self._cast:
            self._cast[key] = self._matrices.to(rows)
        (forth, back), width = self._cast[key], rows.shape[2]
        if self._block.bias is None:
            return self._sum(rows, rows @ forth, back, overwrites), None
        column = rows.new_ones(1, 1, 1) if bias is None else bias.unsqueeze(2)
        along = torch.baddbmm(column * forth[:, width:], rows.expand(len(forth), -1, -1), forth[:, :width])
        whitened = self._sum(rows, along, back[:, :width], overwrites)
        return whitened, self._sum(column.expand(-1, rows.shape[1], 1), along, back[:, width:], False)

    def _sum(self, start: Tensor, along: Tensor, back: Tensor, overwrites: bool) -> Tensor:
        if isinstance(self._boost, Tensor):  # Each simulated path has its own.
            return (start * self._boost).baddbmm_(along, back.mT)
        return (Tensor.baddbmm_ if overwrites else torch.baddbmm)(start, along, back.mT, beta=self._boost)
