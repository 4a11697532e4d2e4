"""One parameter's per-record gradients, written out or kept as the factors that they are built from.

Every tensor starts with the axes (paths, records). A design simulates several paths at once, and a factor
that they all share has one path. Training has one path.

`squared_norms` is fast and differentiable, and only steers a design. Training clips by `squared_bounds`,
which allows for rounding and underflow.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from noiseplan.gradients.products import in_double, record_product, sum_of_squares

NORM_BLOCK = 2**14
"""torch adds a row's squares one after another, which loses digits over many more entries than this."""
PRODUCT_BLOCK = 2**12
"""Columns of a factor that are copied to double precision at once."""
LARGE_GRADIENT = 2**16
"""Past this many entries for each record, saving memory matters more than saving work."""
LOOSEST_BOUND = 2**-12
"""The largest share of a squared bound that may be its allowance for rounding."""


@dataclass
class Dense:
    values: Tensor  # (paths, records, entries)

    def dense(self) -> Tensor:
        return self.values

    def squared_norms(self) -> Tensor:
        return sum_of_squares(self.values)

    def squared_bounds(self) -> Tensor:
        return _row_bounds(self.values)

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

    def squared_bounds(self) -> Tensor:
        if self.backprops.shape[2] == 1:
            return _row_bounds(self.backprops.squeeze(2)) * _row_bounds(self.activations.squeeze(2))
        return _gram_bound(self.term_products())

    def term_products(self) -> Tensor:
        """The inner products of the positions' parts, with a floor under their squared norms."""
        return _floored_gram(self.backprops) * _floored_gram(self.activations)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        weighted = (self.backprops * weights[..., None, None]).flatten(1, 2)
        return record_product(weighted, self.activations.flatten(1, 2)).flatten(1)

    def term_norms(self) -> Tensor:
        """Of each position's part of the gradient, or infinity where the factors cannot bound it tightly."""
        first, second = _norms(self.backprops), _norms(self.activations)
        # Beside so large a factor, its partner's floor or its own overflow would decide the bound.
        return (first * second).where(first.maximum(second) < torch.finfo(first.dtype).max ** 0.25, torch.inf)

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

    def squared_bounds(self) -> Tensor:
        return _gram_bound(self.term_products())

    def term_products(self) -> Tensor:
        return _floored_gram(self.backprops) * self._same_row()

    def weighted_sum(self, weights: Tensor) -> Tensor:
        weighted = self.backprops * weights[..., None, None]
        return self._scattered(weighted.flatten(1, 2), self.rows.flatten(1))

    def term_norms(self) -> Tensor:
        return _norms(self.backprops)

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

    def squared_bounds(self) -> Tensor:
        own = self.table.term_products(), self.head.term_products()
        crossed = self._crossed(_precise_products(self.head.activations, self.table.backprops))
        squares = own[0].sum((2, 3)) + own[1].sum((2, 3)) + 2 * crossed
        norms = torch.cat([products.diagonal(dim1=2, dim2=3) for products in own], 2).sqrt()
        return squares.clamp(min=0) + _rounding(norms)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        weights = weights[..., None, None]
        # The head's backprops are as wide as the table is high, so its activations take the weights.
        activations = (self.head.activations * weights).flatten(1, 2)
        total = (self.head.backprops.flatten(1, 2).mT @ activations).flatten(1)
        backprops = (self.table.backprops * weights).flatten(1, 2)
        return self._with_table(total, backprops, self.table.rows.flatten(1))

    def term_norms(self) -> Tensor:
        return torch.cat([self.table.term_norms(), self.head.term_norms()], 2)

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
        whole = Tied(_joined(tables), _joined(layers))
    else:
        whole = _joined(tables) if tables else _joined(layers)
    return whole if whole.is_compact() else written_out([whole])


def _joined(uses: Sequence[Factors]) -> Factors:
    """As one use, with the positions of them all."""
    if len(uses) == 1:
        return uses[0]
    tensors = {name: value for name, value in vars(uses[0]).items() if isinstance(value, Tensor)}
    paths = max(map(len, tensors.values()))
    joined: dict[str, Any] = {
        name: torch.cat([getattr(use, name).expand(paths, *[-1] * (first.ndim - 1)) for use in uses], 2)
        for name, first in tensors.items()
    }
    return replace(uses[0], **joined)


def written_out(uses: Sequence[Gradients]) -> Dense:
    return Dense(sum((use.dense() for use in uses[1:]), uses[0].dense()))


def loosely_bounded(gradients: Gradients, bounds: Tensor) -> list[int]:
    """In training: the records whose factors give a poor bound, as when their positions nearly cancel."""
    if isinstance(gradients, Dense):
        return []
    is_tight = bounds.isfinite() & (_rounding(gradients.term_norms()) <= LOOSEST_BOUND * bounds)
    return (~is_tight[0]).nonzero().flatten().tolist()


def one_record(gradients: Gradients, record: int) -> Dense:
    return Dense(_mapped(gradients, lambda tensor: tensor[:, record : record + 1]).dense())


def without(gradients: Gradients, dropped: Tensor) -> Gradients:
    """Zeroes the records that `dropped` marks, since a zero weight would not cancel their NaNs."""

    def zeroed(tensor: Tensor) -> Tensor:
        tensor = tensor.clone()
        tensor[dropped.to(tensor.device)] = 0
        return tensor

    return _mapped(gradients, zeroed)


def _mapped(gradients: Gradients, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(gradients, Tied):
        return Tied(_mapped(gradients.table, change), _mapped(gradients.head, change))
    changed: dict[str, Any] = {
        name: change(x) for name, x in vars(gradients).items() if isinstance(x, Tensor)
    }
    return replace(gradients, **changed)


def _norms(factor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(factor, dim=3)


def _row_bounds(rows: Tensor) -> Tensor:
    if rows.shape[-1] > NORM_BLOCK:
        return torch.stack([_row_bounds(block) for block in rows.split(NORM_BLOCK, -1)], -1).sum(-1)
    # The floor keeps a factor that underflows from hiding a huge partner.
    return torch.linalg.vector_norm(rows, dim=-1).square_().clamp_(min=torch.finfo(rows.dtype).tiny)


def _gram(factor: Tensor) -> Tensor:
    return factor @ factor.mT


def _precise_products(first: Tensor, second: Tensor) -> Tensor:
    """`first @ second.mT`, rounded once. In single precision, small terms are lost beside a large one."""

    def product(start: int) -> Tensor:
        block = in_double(first[..., start : start + PRODUCT_BLOCK])
        return (
            block @ (block if second is first else in_double(second[..., start : start + PRODUCT_BLOCK])).mT
        )

    return sum(map(product, range(PRODUCT_BLOCK, first.shape[-1], PRODUCT_BLOCK)), product(0)).to(first)


def _floored_gram(factor: Tensor) -> Tensor:
    gram = _precise_products(factor, factor)
    gram.diagonal(dim1=2, dim2=3).clamp_(min=torch.finfo(gram.dtype).tiny)
    return gram


def _gram_bound(products: Tensor) -> Tensor:
    """The squared norm of a sum, from its terms' inner products, raised by what cancellation could hide."""
    return products.sum((2, 3)).clamp(min=0) + _rounding(products.diagonal(dim1=2, dim2=3).sqrt())


def _rounding(norms: Tensor) -> Tensor:
    """In the squared norm of a sum of terms that have these norms."""
    return 4 * torch.finfo(norms.dtype).eps * norms.sum(2).square()
