"""One parameter's per-record gradients, written out or kept as factors. Records are the first dimension."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

# torch adds a row's squares one after another, which loses digits over millions of entries.
NORM_BLOCK = 2**14


@dataclass
class Dense:
    values: Tensor  # (records, entries)

    def squared_norms(self) -> Tensor:
        return _squared_norms(self.values)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return weights @ self.values

    def dense(self) -> Tensor:
        return self.values


@dataclass
class Outer:
    """A Linear weight's gradient: the sum over positions of backprop times activation."""

    backprops: Tensor  # (records, positions, outputs)
    activations: Tensor  # (records, positions, inputs)

    def squared_norms(self) -> Tensor:
        if self.backprops.shape[1] == 1:
            return _squared_norms(self.backprops[:, 0]) * _squared_norms(self.activations[:, 0])
        return _gram_total(_gram(self.backprops) * _gram(self.activations))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        weighted = self.backprops * weights[:, None, None]
        return (weighted.flatten(0, 1).T @ self.activations.flatten(0, 1)).flatten()

    def dense(self) -> Tensor:
        return (self.backprops.mT @ self.activations).flatten(1)


@dataclass
class Lookup:
    """An Embedding weight's gradient: each position's backprop, added to the row that it read."""

    backprops: Tensor  # (records, positions, width)
    rows: Tensor  # (records, positions)
    height: int

    def squared_norms(self) -> Tensor:
        return _gram_total(_gram(self.backprops) * (self.rows[:, :, None] == self.rows[:, None, :]))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        weighted = (self.backprops * weights[:, None, None]).flatten(0, 1)
        table = weighted.new_zeros(self.height, weighted.shape[1])
        return table.index_add_(0, self.rows.flatten(), weighted).flatten()

    def dense(self) -> Tensor:
        records, _, width = self.backprops.shape
        index = self.rows[:, :, None].expand_as(self.backprops)
        tables = self.backprops.new_zeros(records, self.height, width)
        return tables.scatter_add_(1, index, self.backprops).flatten(1)


Gradients = Dense | Outer | Lookup


def combine(uses: list[Gradients]) -> Gradients:
    """The sum of a parameter's uses, as factors where their Gram matrices are smaller than the gradient."""
    if len(outers := [use for use in uses if isinstance(use, Outer)]) == len(uses):
        positions = sum(use.backprops.shape[1] for use in outers)
        if positions**2 <= outers[0].backprops.shape[2] * outers[0].activations.shape[2]:
            return Outer(_joined([u.backprops for u in outers]), _joined([u.activations for u in outers]))
    if len(lookups := [use for use in uses if isinstance(use, Lookup)]) == len(uses):
        positions, height = sum(use.rows.shape[1] for use in lookups), lookups[0].height
        if positions**2 <= height * lookups[0].backprops.shape[2]:
            return Lookup(_joined([u.backprops for u in lookups]), _joined([u.rows for u in lookups]), height)
    return Dense(sum((use.dense() for use in uses[1:]), uses[0].dense()))


def without(gradients: Gradients, dropped: Tensor) -> Gradients:
    """Zeroes some records, since a zero weight would not cancel their NaNs."""
    tensors = {name: value.clone() for name, value in vars(gradients).items() if isinstance(value, Tensor)}
    for tensor in tensors.values():
        tensor[dropped.to(tensor.device)] = 0
    return replace(gradients, **tensors)  # type: ignore[arg-type]


def _joined(factors: list[Tensor]) -> Tensor:
    return factors[0] if len(factors) == 1 else torch.cat(factors, dim=1)


def _squared_norms(rows: Tensor) -> Tensor:
    if rows.shape[1] > NORM_BLOCK:
        return torch.stack([_squared_norms(block) for block in rows.split(NORM_BLOCK, 1)], dim=1).sum(1)
    # The floor keeps a factor that underflows from hiding a huge partner.
    return torch.linalg.vector_norm(rows, dim=1).square_().clamp_(min=torch.finfo(rows.dtype).tiny)


def _gram(factor: Tensor) -> Tensor:
    gram = factor @ factor.mT
    gram.diagonal(dim1=1, dim2=2).clamp_(min=torch.finfo(gram.dtype).tiny)
    return gram


def _gram_total(products: Tensor) -> Tensor:
    """The squared norm of a sum, from its terms' inner products, raised by what cancellation could hide."""
    rounding = 4 * torch.finfo(products.dtype).eps * products.diagonal(dim1=1, dim2=2).sqrt().sum(1).square()
    return products.sum((1, 2)).clamp(min=0) + rounding
