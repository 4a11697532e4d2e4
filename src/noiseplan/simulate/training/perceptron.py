"""A multilayer perceptron's clipped sum and its derivative, in closed form.

On a small network, vmap and two levels of autograd cost several times the arithmetic. Here tensors are
(paths, width, records), and one product serves every path of the first layer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from noiseplan.gradients.factors import Dense, Gradients, Outer
from noiseplan.simulate.batches import Batch
from noiseplan.simulate.network.functional import Network
from noiseplan.simulate.network.isolated import Isolated, rows_apart
from noiseplan.simulate.training.chain import chain_of, is_stock
from noiseplan.simulate.training.output_derivatives import Derivatives, by_autograd, closed_form, is_entrywise


class Activation(NamedTuple):
    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor, Tensor], Tensor]
    """From the input and the value."""
    bend: Callable[[Tensor, Tensor], Tensor] | None
    """The second derivative over the first, from the value and the slope."""


ACTIVATIONS: dict[type[nn.Module], Activation] = {
    nn.ReLU: Activation(torch.relu, lambda _, value: value.sign(), None),
    nn.Tanh: Activation(torch.tanh, lambda _, value: 1 - value * value, lambda value, _: -2 * value),
    nn.Sigmoid: Activation(
        torch.sigmoid, lambda _, value: value * (1 - value), lambda value, _: 1 - 2 * value
    ),
    nn.Softplus: Activation(
        functional.softplus, lambda given, _: given.sigmoid(), lambda _, slope: 1 - slope
    ),
}


class Layer(NamedTuple):
    """Where a Linear's parameters are in the network's list."""

    weight: int
    bias: int | None


@dataclass
class Perceptron:
    network: Network
    """It computes the loss. Unless the perceptron `keeps_apart` the records, it must be an `Isolated`."""
    layers: list[Layer]
    activations: list[Activation]

    @classmethod
    def of(cls, network: Network, records: Batch) -> "Perceptron | None":
        """For a Linear or a chain of them with activations between, all trained and stock."""
        model = network.module
        is_plain = not network.masks and all(map(is_stock, model.modules()))
        if not (is_plain and all(type(slot.layer) is nn.Linear for slot in network.slots)):
            return None
        if len(network.sizes) < len([*model.parameters()]):  # Spares tracing a large, frozen model.
            return None
        modules = chain_of(model)
        first = modules[0] if modules else None
        flattens = type(first) is nn.Flatten and (first.start_dim, first.end_dim) == (1, -1)
        linears, between = modules[flattens::2], modules[flattens + 1 :: 2]
        places = {(layer, name): index for layer, name, index in network.slots}
        layers = [Layer(places.get((each, "weight"), -1), places.get((each, "bias"))) for each in linears]
        used = sorted(index for layer in layers for index in layer if index is not None)
        shape = _features(records).shape
        if (
            len(linears) == len(between) + 1
            and all(type(each) is nn.Linear for each in linears)
            and all(type(each) in ACTIVATIONS for each in between)
            and all((each.beta, each.threshold) == (1, 20) for each in between if type(each) is nn.Softplus)
            and used == list(range(len(network.sizes)))  # None is tied or used twice.
            and len(used) == sum(1 + (each.bias is not None) for each in linears)  # None is frozen.
            and shape[1:].numel() == network.shapes[layers[0].weight][1]  # A record is one row.
            and (flattens or len(shape) == 2)
        ):
            return cls(network, layers, [ACTIVATIONS[type(each)] for each in between])
        return None

    @property
    def record_bytes(self) -> int:
        """About what a pass and its derivative hold for each record and path."""
        outputs, inputs = zip(*(self.network.shapes[layer.weight] for layer in self.layers), strict=True)
        return (inputs[0] // 2 + 4 * sum(outputs) + 4) * self.network.start().element_size()

    def keeps_apart(self, records: Batch) -> bool:
        """Whether its form alone shows that none of these records breaks the loss or affects another."""
        loss, targets, width = self.network.loss, records[1], self.network.shapes[self.layers[-1].weight][0]
        if not closed_form(loss, targets):
            return is_entrywise(loss) and isinstance(targets, Tensor) and targets.shape[1:] == (width,)
        return targets.is_floating_point() or bool(targets.min() >= 0 and targets.max() < width)

    def record_gradients(self, flat: Tensor, batch: Batch) -> list[list[Gradients]]:
        """Each parameter's, as one cohort. Unlike `clipped_sum`, they cannot be differentiated."""
        run, found = _Pass(self, flat.detach(), batch, 1.0, False), dict[int, Gradients]()
        for (weight, bias), inputs, backprops in zip(self.layers, run.inputs, run.backprops, strict=True):
            inputs = inputs if inputs.dim() == 3 else inputs.unsqueeze(0)
            found[weight] = Outer(backprops.mT.unsqueeze(2), inputs.mT.unsqueeze(2))
            if bias is not None:
                found[bias] = Dense(backprops.mT)
        return [[found[index] for index in range(len(found))]]

    def clipped_sum(self, flat: Tensor, batch: Batch, clip: float, smooth: bool) -> Tensor:
        if flat.requires_grad and torch.is_grad_enabled():
            return _ClippedSum.apply(flat, self, batch, clip, smooth)
        return _Pass(self, flat.detach(), batch, clip, smooth).clipped_sum()

    def split(self, flat: Tensor) -> list[tuple[Tensor, Tensor | None]]:
        """Each layer's weights, and its biases as a column."""
        parts, shapes = flat.split_with_sizes(self.network.sizes, 1), self.network.shapes
        return [
            (parts[weight].view(-1, *shapes[weight]), None if bias is None else parts[bias].unsqueeze(2))
            for weight, bias in self.layers
        ]

    def joined(self, products: list[Tensor], backprops: list[Tensor]) -> Tensor:
        """The flat vector of each layer's product for its weights, and summed backprops for its biases."""
        parts = {}
        for (weight, bias), product, backprop in zip(self.layers, products, backprops, strict=True):
            parts[weight] = product.flatten(1)
            if bias is not None:
                parts[bias] = backprop.sum(2)
        return torch.cat([parts[index] for index in range(len(parts))], 1)

    def loss_derivatives(self, outputs: Tensor, targets: Any) -> Derivatives:
        if known := closed_form(self.network.loss, targets):
            return known(outputs, targets)
        return by_autograd(self._total_loss, outputs, targets)

    def _total_loss(self, rows: Tensor, targets: Any) -> Tensor:
        outputs = [rows_apart(rows)] if isinstance(self.network, Isolated) else rows
        return self.network.total_loss(outputs, (rows, targets))


class _Pass:
    """One batch, forward and back. A record's gradient in a layer is its backprop times its input."""

    def __init__(self, model: Perceptron, flat: Tensor, batch: Batch, clip: float, smooth: bool) -> None:
        self.model, self.clip, self.smooth = model, clip, smooth
        self.parameters = model.split(flat)
        self.inputs, self.slopes = [_features(batch).flatten(1).T], []
        outputs = _affine(*self.parameters[0], self.inputs[0])
        for activation, parameters in zip(model.activations, self.parameters[1:], strict=True):
            self.inputs.append(activation.value(outputs))
            self.slopes.append(activation.slope(outputs, self.inputs[-1]))
            outputs = _affine(*parameters, self.inputs[-1])
        last, self.curvature = model.loss_derivatives(outputs, batch[1])
        self.backprops = [last]
        for (weights, _), slope in zip(self.parameters[:0:-1], self.slopes[::-1], strict=True):
            self.backprops.insert(0, weights.mT.bmm(self.backprops[0]).mul_(slope))
        self.backprop_squares = [_dot(each, each) for each in self.backprops]
        self.input_squares = [
            _dot(each, each) if layer.bias is None else _dot(each, each).add_(1)
            for each, layer in zip(self.inputs, model.layers, strict=True)
        ]
        excess = _sum_of_products(self.backprop_squares, self.input_squares).div_(clip**2)
        self.shrink = (excess.add_(1) if smooth else excess.clamp_(min=1)).rsqrt_()

    def clipped_sum(self) -> Tensor:
        shrunk = [each * self.shrink for each in self.backprops]
        return self.model.joined(list(map(_over_records, shrunk, self.inputs)), shrunk)

    def pull_back(self, direction: Tensor) -> Tensor:
        """The derivative of `<direction, clipped sum>` in the parameters.

        A record adds its Hessian times `shrink * direction + along * its gradient`, where the second term
        comes from the shrink's own derivative. Pearlmutter's two passes give that product.
        """
        directions, shrink = self.model.split(direction.contiguous()), self.shrink
        moves = [_affine(*each, inputs) for each, inputs in zip(directions, self.inputs, strict=True)]
        along = _sum_of_products(moves, self.backprops, _dot).mul_(shrink**3).div_(-(self.clip**2))
        if not self.smooth:
            along.mul_(shrink < 1)

        input_moves = []  # Forward: how the outputs of each layer move, and so the inputs of the next.
        for index, move in enumerate(moves):
            move.mul_(shrink).addcmul_(self.backprops[index], along * self.input_squares[index])
            if index:
                input_moves.append(moves[index - 1] * self.slopes[index - 1])
                move.baddbmm_(self.parameters[index][0], input_moves[-1])

        changes = [self.curvature(moves[-1])]  # Back: how each layer's backprops change.
        for below, above in reversed(list(pairwise(range(len(moves))))):
            inputs, slope = self.inputs[above], self.slopes[below]
            change = directions[above][0].mT.bmm(self.backprops[above]).mul_(shrink)
            change.baddbmm_(self.parameters[above][0].mT, changes[0])
            change.addcmul_(inputs, along * self.backprop_squares[above]).mul_(slope)
            if bend := self.model.activations[below].bend:
                change.addcmul_(bend(inputs, slope).mul_(moves[below]), self.backprops[below])
            changes.insert(0, change)

        products = list(map(_over_records, changes, self.inputs))
        for product, backprops, input_move in zip(products[1:], self.backprops[1:], input_moves, strict=True):
            product.baddbmm_(backprops, input_move.mT)
        return self.model.joined(products, changes)


class _ClippedSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, flat: Tensor, model: Perceptron, *rest: Any) -> Tensor:
        context.kept = _Pass(model, flat.detach(), *rest)
        return context.kept.clipped_sum()

    @staticmethod
    def backward(context: Any, *pulled: Tensor) -> tuple[Tensor | None, ...]:
        kept, context.kept = context.kept, None  # Freed now, as autograd frees what it saved.
        return kept.pull_back(pulled[0]), None, None, None, None


def _features(batch: Batch) -> Tensor:
    """The model takes one tensor, which a dict or a tuple may hold."""
    return batch[0] if isinstance(batch[0], Tensor) else tree_leaves(batch[0])[0]


def _affine(weights: Tensor, biases: Tensor | None, inputs: Tensor) -> Tensor:
    if inputs.dim() == 2:  # All paths share them.
        outputs = weights.flatten(0, 1).mm(inputs).view(len(weights), weights.shape[1], -1)
    else:
        outputs = weights.bmm(inputs)
    return outputs if biases is None else outputs.add_(biases)


def _over_records(backprops: Tensor, inputs: Tensor) -> Tensor:
    if inputs.dim() == 2:
        return backprops.flatten(0, 1).mm(inputs.T).view(len(backprops), backprops.shape[1], -1)
    return backprops.bmm(inputs.mT)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    """For each path and record."""
    product = first * second
    return product if product.shape[-2] == 1 else product.sum(-2, keepdim=True)


def _sum_of_products(
    firsts: list[Tensor], seconds: list[Tensor], product: Callable[[Tensor, Tensor], Tensor] = torch.mul
) -> Tensor:
    total, *rest = map(product, firsts, seconds)
    for term in rest:
        total.add_(term)
    return total
