"""Per-record gradients of common layers, held as factors so that they need not be built.

A rule reads a layer's input and the loss gradient at its output. Both have the axes (paths, records)
before the shape that the layer would see for one record. An input that all paths share has one path.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from noiseplan.dynamics.layout import linear_by_feature, record_product, sum_of_squares


@dataclass
class Dense:
    """Gradients written out: (paths, records, size)."""

    values: Tensor

    def dense(self) -> Tensor:
        return self.values

    def squared_norms(self) -> Tensor:
        return sum_of_squares(self.values)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return record_product(weights.unsqueeze(2), self.values).squeeze(1)


@dataclass
class Outer:
    """Gradients `left.T @ right`, from factors of shape (paths, records, positions, width)."""

    left: Tensor
    right: Tensor

    def dense(self) -> Tensor:
        return (self.left.mT @ self.right).flatten(2)

    def squared_norms(self) -> Tensor:
        if self.left.shape[2] == 1:
            return sum_of_squares(self.left.squeeze(2)) * sum_of_squares(self.right.squeeze(2))
        return ((self.left @ self.left.mT) * (self.right @ self.right.mT)).sum((2, 3))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        left = (self.left * weights[..., None, None]).flatten(1, 2)
        return record_product(left, self.right.flatten(1, 2)).flatten(1)

    def is_compact(self) -> bool:
        """Whether comparing positions with each other is cheaper than building the gradients."""
        positions, rows, columns = *self.left.shape[2:], self.right.shape[3]
        return positions == 1 or 2 * positions * (rows + columns) < rows * columns


@dataclass
class Lookup:
    """Gradients of a table: `values` (paths, records, positions, width) added to the rows `indices`."""

    indices: Tensor
    values: Tensor
    rows: int

    def dense(self) -> Tensor:
        return self._scatter(self.indices, self.values)

    def squared_norms(self) -> Tensor:
        same_row = self.indices.unsqueeze(3) == self.indices.unsqueeze(2)
        return ((self.values @ self.values.mT) * same_row).sum((2, 3))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        values = self.values * weights[..., None, None]
        return self._scatter(self.indices.flatten(1), values.flatten(1, 2))

    def _scatter(self, indices: Tensor, values: Tensor) -> Tensor:
        table = values.new_zeros(*values.shape[:-2], self.rows, values.shape[-1])
        return table.scatter_add(-2, indices.unsqueeze(-1).expand_as(values), values).flatten(-2)


Gradients = Dense | Outer | Lookup
Rule = Callable[[Any, Tensor, Tensor, str], Gradients]


def combine(uses: Sequence[Gradients]) -> Gradients:
    """The gradients of a parameter, from each of its uses, in their cheapest form."""
    outers = [use for use in uses if isinstance(use, Outer)]
    whole = uses[0]
    if len(uses) > 1 and len(outers) == len(uses):
        rights = [use.right.expand(len(use.left), -1, -1, -1) for use in outers]
        whole = Outer(torch.cat([use.left for use in outers], 2), torch.cat(rights, 2))
    elif len(uses) > 1:
        whole = Dense(sum((use.dense() for use in uses[1:]), uses[0].dense()))
    return Dense(whole.dense()) if isinstance(whole, Outer) and not whole.is_compact() else whole


def _by_position(values: Tensor, width: int) -> Tensor:
    return values.reshape(*values.shape[:2], -1, width)


def _summed_over_positions(values: Tensor) -> Dense:
    return Dense(values.squeeze(2) if values.shape[2] == 1 else values.sum(2))


def _linear(layer: nn.Linear, inputs: Tensor, pulled: Tensor, name: str) -> Gradients:
    pulled = _by_position(pulled, layer.out_features)
    if name == "bias":
        return _summed_over_positions(pulled)
    return Outer(pulled, _by_position(inputs, layer.in_features))


def _convolution(layer: nn.Conv1d | nn.Conv2d, inputs: Tensor, pulled: Tensor, name: str) -> Gradients:
    axes = len(layer.kernel_size)
    pulled = _by_position(pulled.movedim(-axes - 1, -1), layer.out_channels)
    if name == "bias":
        return _summed_over_positions(pulled)
    images = inputs.reshape(-1, *inputs.shape[-axes - 1 :])
    if any(padding := layer._reversed_padding_repeated_twice):
        images = functional.pad(images, padding, layer.padding_mode.replace("zeros", "constant"))
    size, gap, stride = ((1, *values)[-2:] for values in (layer.kernel_size, layer.dilation, layer.stride))
    patches = functional.unfold(images if axes == 2 else images.unsqueeze(2), size, gap, stride=stride)
    patches = patches.mT.reshape(*inputs.shape[:2], pulled.shape[2], -1)
    if layer.groups == 1:
        return Outer(pulled, patches)
    groups = zip(pulled.chunk(layer.groups, -1), patches.chunk(layer.groups, -1), strict=True)
    return Dense(torch.cat([Outer(*group).dense() for group in groups], -1))


def _embedding(layer: nn.Embedding, inputs: Tensor, pulled: Tensor, name: str) -> Gradients:
    indices = inputs.reshape(*inputs.shape[:2], -1).long()
    pulled = _by_position(pulled, layer.embedding_dim)
    if layer.padding_idx is not None:
        pulled = pulled * (indices != layer.padding_idx).unsqueeze(-1)
    return Lookup(indices, pulled, layer.num_embeddings)


def _layer_norm(layer: nn.LayerNorm, inputs: Tensor, pulled: Tensor, name: str) -> Gradients:
    if name == "weight":
        pulled = pulled * functional.layer_norm(inputs, layer.normalized_shape, eps=layer.eps)
    return _summed_over_positions(_by_position(pulled, torch.Size(layer.normalized_shape).numel()))


def _group_norm(layer: nn.GroupNorm, inputs: Tensor, pulled: Tensor, name: str) -> Gradients:
    if name == "weight":
        normalised = functional.group_norm(inputs.flatten(0, 2), layer.num_groups, eps=layer.eps)
        pulled = pulled * normalised.view_as(inputs)
    return Dense(pulled.reshape(*pulled.shape[:4], -1).sum((2, 4)))


RULES: dict[type[nn.Module], Rule] = {
    nn.Linear: _linear,
    nn.Conv1d: _convolution,
    nn.Conv2d: _convolution,
    nn.Embedding: _embedding,
    nn.LayerNorm: _layer_norm,
    nn.GroupNorm: _group_norm,
}


def rule_for(layer: nn.Module) -> Rule | None:
    """The rule for a layer whose forward pass is that of a known type."""
    replaced = vars(layer).get("forward")
    if replaced is not None and getattr(replaced, "func", None) is not linear_by_feature:
        return None
    known = (kind for kind in RULES if isinstance(layer, kind) and type(layer).forward is kind.forward)
    return next((RULES[kind] for kind in known), None)
