"""A layer's whitening as a training step applies it: in the gradients' own type, with the bias kept apart.

It gives what `Whitener.whitened` gives on the joined matrix, without the copies. Its rounding changes the
gradient before the norm is taken, and so has no part in the bound.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from noiseplan.geometry.blocks import Block
from noiseplan.geometry.whitener import Whitener
from noiseplan.gradients.factors import Dense, Gradients, Outer
from noiseplan.gradients.products import ALIGNMENT, wide_product


class AppliedWhitening:
    """It lasts until the next refresh, so the host reads its gain only then."""

    def __init__(self, block: Block, whitener: Whitener) -> None:
        self._block, self.directions = block, whitener.directions
        self._gain, self._spread = float(whitener.gain), float(whitener.spread())
        back = whitener.directions * (whitener.shrinks - 1) * whitener.gain
        self._matrices = functional.pad(
            torch.cat([whitener.directions, back]), (0, -back.shape[2] % ALIGNMENT)
        )
        self._cast: dict[object, Tensor] = {}

    def __call__(self, gradients: dict[int, Gradients]) -> dict[int, Gradients]:
        """The layer's own, whitened. A weight's written gradient is overwritten."""
        block, weight = self._block, gradients[self._block.weight]
        if isinstance(weight, Outer):  # The bias has the same backprops, and an input of 1.
            rows, column = self._whitened(weight.activations.flatten(0, 2), None, torch.addmm)
            found: list[Gradients] = [Outer(weight.backprops, rows.view(weight.activations.shape))]
            if column is not None:
                by_record = column.view(-1, 1, weight.backprops.shape[2])
                found.append(Dense(wide_product(by_record, weight.backprops[0]).transpose(0, 1)))
        else:
            values = weight.dense()
            bias = None if block.bias is None else gradients[block.bias].dense().reshape(-1, 1).to(values)
            pair = self._whitened(values.reshape(values.shape[1] * block.outputs, -1), bias, Tensor.addmm_)
            found = [Dense(x.view(*values.shape[:2], -1)) for x in pair if x is not None]
        return dict(zip((block.weight, block.bias), found, strict=False))  # type: ignore[arg-type]

    def update(self, release: Sequence[Tensor]) -> None:
        """As `Whitener.update`, in place, on the rows that this rank holds."""
        block = self._block
        weight = release[block.weight].view(-1, block.width - (block.bias is not None))
        bias = None if block.bias is None else release[block.bias].view(-1, 1)
        for target, values in zip((weight, bias), self._whitened(weight, bias, Tensor.addmm_), strict=True):
            if values is not None:
                torch.div(values, self._spread, out=target)

    def _whitened(
        self, rows: Tensor, column: Tensor | None, add: Callable[..., Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        """`column` is the bias's, or None for ones."""
        if (key := (rows.dtype, rows.device)) not in self._cast:
            self._cast[key] = self._matrices.to(rows)
        (forth, back), width = self._cast[key], rows.shape[1]
        if self._block.bias is None:
            return add(rows, rows @ forth, back.T, beta=self._gain), None
        along = torch.addmm(forth[width] if column is None else column * forth[width], rows, forth[:width])
        start = rows.new_ones(1) if column is None else column
        return (
            add(rows, along, back[:width].T, beta=self._gain),
            torch.addmm(start, along, back[width:].T, beta=self._gain),
        )
