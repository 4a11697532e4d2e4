"""One parameter's per-record gradients, written out or kept as the factors that they are built from.

Every tensor starts with the axes (paths, records). A design simulates several paths at once, and a factor
that they all share has one path. Training has one path.

`squared_norms` is fast and differentiable, and only steers a design. Training clips by `bounds.py`,
which allows for rounding and underflow.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from noiseplan.gradients.products import record_product, sum_of_squares

LARGE_GRADIENT = 2**16
"""Past this many entries for each record, saving memory matters more than saving work."""


@dataclass
class Dense:
    values: Tensor  # (paths, records, entries)

    def dense(self) -> Tensor:
        return self.values

    def squared_norms(self) -> Tensor:
        return sum_of_squares(self.values)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return record_product(weights.unsqueeze(2), self.values).squeeze(1)


@dataclass
class Outer:
    """A weight matrix's gradient: the sum over positions of backprop times activation.

    For a weight that is stored transposed, the two change places.
    """

    backprops: Tensor  # (paths, records, positions, outputs)
    activations: Tensor  # (paths, records, positions, inputs)

    def dense(self) -> Tensor:
        return (self.backprops.mT @ self.activations).flatten(2)

    def squared_norms(self) -> Tensor:
        if self.backprops.shape[2] == 1:
            return sum_of_squares(self.backprops.squeeze(2)) * sum_of_squares(self.activations.squeeze(2))
        return (_gram(self.backprops) * _gram(self.activations)).sum((2, 3))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        weighted = (self.backprops * weights[..., None, None]).flatten(1, 2)
        return record_product(weighted, self.activations.flatten(1, 2)).flatten(1)

    def is_compact(self) -> bool:
        """Whether comparing positions with each other is cheaper than building the gradients."""
        positions, outputs, inputs = *self.backprops.shape[2:], self.activations.shape[3]
        if outputs * inputs > LARGE_GRADIENT:
            return positions**2 <= outputs * inputs
        return positions == 1 or 2 * positions * (outputs + inputs) < outputs * inputs


@dataclass
class Lookup:
    """A table's gradient: each position's backprop, added to the row that it read."""

    backprops: Tensor  # (paths, records, positions, width)
    rows: Tensor  # (paths, records, positions)
    height: int

    def dense(self) -> Tensor:
        return self._scattered(self.backprops, self.rows)

    def squared_norms(self) -> Tensor:
        return (_gram(self.backprops) * self._same_row()).sum((2, 3))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        weighted = self.backprops * weights[..., None, None]
        return self._scattered(weighted.flatten(1, 2), self.rows.flatten(1))

    def is_compact(self) -> bool:
        return self.rows.shape[2] ** 2 <= self.height * self.backprops.shape[3]

    def _same_row(self) -> Tensor:
        return self.rows.unsqueeze(3) == self.rows.unsqueeze(2)

    def _scattered(self, values: Tensor, rows: Tensor) -> Tensor:
        table = values.new_zeros(*values.shape[:-2], self.height, values.shape[-1])
        return table.scatter_add_(-2, rows.unsqueeze(-1).expand_as(values), values).flatten(-2)


@dataclass
class Tied:
    """The gradient of a table that is also a layer's weight, as in a language model with a tied head."""

    table: Lookup
    head: Outer

    def dense(self) -> Tensor:
        return self._with_table(self.head.dense(), self.table.backprops, self.table.rows)

    def squared_norms(self) -> Tensor:
        crossed = self._crossed(self.head.activations @ self.table.backprops.mT)
        return self.table.squared_norms() + self.head.squared_norms() + 2 * crossed

    def weighted_sum(self, weights: Tensor) -> Tensor:
        weights = weights[..., None, None]
        # The head's backprops are as wide as the table is high, so its activations take the weights.
        activations = (self.head.activations * weights).flatten(1, 2)
        total = (self.head.backprops.flatten(1, 2).mT @ activations).flatten(1)
        backprops = (self.table.backprops * weights).flatten(1, 2)
        return self._with_table(total, backprops, self.table.rows.flatten(1))

    def is_compact(self) -> bool:
        return self.table.is_compact() and self.head.is_compact()

    def _crossed(self, alike: Tensor) -> Tensor:
        """The inner product of the two parts, from those of the head's inputs with the table's backprops."""
        at_rows = self.head.backprops.expand(len(alike), -1, -1, -1)
        return (alike * at_rows.gather(3, self.table.rows.unsqueeze(2).expand_as(alike))).sum((2, 3))

    def _with_table(self, total: Tensor, backprops: Tensor, rows: Tensor) -> Tensor:
        """Adds to `total` in place."""
        matrix = total.unflatten(-1, (self.table.height, -1))
        return matrix.scatter_add_(-2, rows.unsqueeze(-1).expand_as(backprops), backprops).flatten(-2)


Gradients = Dense | Outer | Lookup | Tied
Factors = TypeVar("Factors", Outer, Lookup)


def combine(uses: Sequence[Gradients]) -> Gradients:
    """The sum of a parameter's uses, in its cheapest form."""
    tables, layers = [x for x in uses if isinstance(x, Lookup)], [x for x in uses if isinstance(x, Outer)]
    if len(tables) + len(layers) < len(uses):
        return written_out(uses)
    whole: Outer | Lookup | Tied
    if tables and layers:
        whole = Tied(joined(tables), joined(layers))
    else:
        whole = joined(tables) if tables else joined(layers)
    return whole if whole.is_compact() else written_out([whole])


def joined(uses: Sequence[Factors]) -> Factors:
    """As one use, with the positions of them all."""
    if len(uses) == 1:
        return uses[0]
    tensors = {name: value for name, value in vars(uses[0]).items() if isinstance(value, Tensor)}
    paths = max(map(len, tensors.values()))
    longer: dict[str, Any] = {
        name: torch.cat([getattr(use, name).expand(paths, *[-1] * (first.ndim - 1)) for use in uses], 2)
        for name, first in tensors.items()
    }
    return replace(uses[0], **longer)


def written_out(uses: Sequence[Gradients]) -> Dense:
    return Dense(sum((use.dense() for use in uses[1:]), uses[0].dense()))


def without(gradients: Gradients, dropped: Tensor) -> Gradients:
    """In training: zeroes the records that `dropped` marks. A zero weight would not cancel their NaNs."""
    return _mapped(gradients, lambda x: x.masked_fill(dropped.to(x.device).view(-1, *[1] * (x.ndim - 2)), 0))


def cast(gradients: Gradients, dtype: torch.dtype) -> Any:
    return _mapped(gradients, lambda x: x.to(dtype))


def _mapped(gradients: Gradients, change: Callable[[Tensor], Tensor]) -> Any:
    """With each of its floating-point tensors changed."""
    if isinstance(gradients, Tied):
        return Tied(_mapped(gradients.table, change), _mapped(gradients.head, change))
    values = {
        name: x for name, x in vars(gradients).items() if isinstance(x, Tensor) and x.is_floating_point()
    }
    changed: dict[str, Any] = {name: change(x) for name, x in values.items()}
    return replace(gradients, **changed)


def _gram(factor: Tensor) -> Tensor:
    return factor @ factor.mT
