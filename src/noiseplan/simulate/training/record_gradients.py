"""Three ways to pass a batch through a network for its per-record gradients, differentiably."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import vmap

from noiseplan.gradients.clipping import clipped_sum
from noiseplan.gradients.factors import Dense, Gradients, combine
from noiseplan.gradients.rules import Rule
from noiseplan.simulate.batches import Batch, pieces, records_in, take
from noiseplan.simulate.descent import Differentiator
from noiseplan.simulate.network.kernels import unfused
from noiseplan.simulate.training.perceptron import Perceptron

Forward = Callable[..., Any]


@dataclass(frozen=True)
class RecordGradients(Differentiator, ABC):
    maps_paths: bool = False
    """Whether several paths can pass at once."""
    ruled: frozenset[int] = frozenset()
    """The parameters, by position, whose gradients come from a layer rule."""

    @abstractmethod
    def __call__(self, flat: Tensor, batch: Batch) -> list[Gradients]:
        """The gradients of each parameter at `flat`, which is (paths, size)."""

    def clipped_sum(self, flat: Tensor, batch: Batch, clip: float, smooth: bool) -> Tensor:
        if self._perceptron and self._perceptron.takes(batch):
            return self._perceptron.clipped_sum(flat, batch, clip, smooth)
        return clipped_sum(self(flat, batch), clip, smooth)

    @cached_property
    def _perceptron(self) -> Perceptron | None:
        # Only Together has been shown that the loss takes each row as a record.
        is_by_row = type(self) is Together and not self.has_dropout
        return Perceptron.of(self.network, self.loss_is_mean) if is_by_row else None


class Looped(RecordGradients):
    """One record at a time in Python, for models that torch.func cannot map."""

    @torch.enable_grad()
    def __call__(self, flat: Tensor, batch: Batch) -> list[Gradients]:
        [point] = flat if flat.requires_grad else flat.detach().requires_grad_()
        rows: list[Tensor] = []
        with unfused():
            for record in pieces(batch, 1):
                rows += _gradients(self.network.loss_at(point, record), 1, [point], flat.requires_grad)
        return [Dense(part) for part in torch.stack(rows).unsqueeze(0).split(self.network.sizes, -1)]


class Together(RecordGradients):
    """The whole batch at once, as in training. Every parameter needs a rule."""

    @torch.enable_grad()
    def __call__(self, flat: Tensor, batch: Batch) -> list[Gradients]:
        count, layers = records_in(batch), list[nn.Module]()
        forward, zero, parameters = self._prepare(flat, count, partial(self._tapped_loss, layers))
        # vmap draws other dropout masks than a plain call, and a path must not depend on its company.
        alone = len(flat) == 1 and not (self.has_dropout and self.maps_paths)
        if alone:
            losses, inputs, taps = forward(batch, zero[0], *(parameter[0] for parameter in parameters))
        else:  # Paths differ in their noise alone, so they share dropout masks.
            losses, inputs, taps = vmap(partial(forward, batch), randomness="same")(zero, *parameters)
        unruled = {index: values for index, values in enumerate(parameters) if index not in self.ruled}
        found = _gradients(losses, self._divisor(count), [*taps, *unruled.values()], flat.requires_grad)

        uses: list[list[Gradients]] = [[] for _ in parameters]
        for layer, given, backprops in zip(layers, inputs, found, strict=False):
            given = given if flat.requires_grad else given.detach()
            if alone:
                given, backprops = given.unsqueeze(0), backprops.unsqueeze(0)
            elif given.stride(0) == 0:  # the same on every path
                given = given[:1]
            for rule, name, index in self._rules[layer]:
                uses[index].append(rule(layer, self._by_record(given), self._by_record(backprops), name))
        for index, gradient in zip(unruled, found[len(taps) :], strict=True):
            uses[index].append(Dense(gradient.reshape(len(flat), count, -1)))
        return [
            combine(used) if used else Dense(flat.new_zeros(len(flat), count, size))
            for used, size in zip(uses, self.network.sizes, strict=True)
        ]

    @cached_property
    def _rules(self) -> dict[nn.Module, list[tuple[Rule, str, int]]]:
        rules = defaultdict(list)
        for layer, name, index in self.network.slots:
            if index in self.ruled and layer in self.network.rules:
                rules[layer].append((self.network.rules[layer], name, index))
        return dict(rules)

    def _tapped_loss(self, layers: list[nn.Module], batch: Batch, zero: Tensor, *parameters: Tensor) -> Any:
        """One path's loss, and the inputs and taps of the ruled layers, which are added to `layers`."""
        with self.network.watching(self._rules, zero) as calls:
            loss = self.network.batch_loss(parameters, batch)
        layers += [call.layer for call in calls]
        return loss, [call.inputs for call in calls], [call.tap for call in calls]

    def _prepare(self, flat: Tensor, count: int, loss: Forward) -> tuple[Forward, Tensor, list[Tensor]]:
        """The function of one path, the zero that its taps are views of, and the parameters."""
        return loss, flat.new_zeros(len(flat), requires_grad=True), self.network.split(flat)

    def _divisor(self, count: int) -> int:
        return count if self.loss_is_mean else 1

    def _by_record(self, values: Tensor) -> Tensor:
        """With each record as a batch of one, as the rules take it."""
        return values.unsqueeze(2)


class Mapped(Together):
    """Each record as a batch of its own, under torch.func. A parameter with no rule gets a view for each."""

    def _prepare(self, flat: Tensor, count: int, loss: Forward) -> tuple[Forward, Tensor, list[Tensor]]:
        parameters = self.network.split(flat)
        axes = [None if index in self.ruled else 0 for index in range(len(parameters))]
        for index in set(range(len(parameters))) - self.ruled:
            views = parameters[index].unsqueeze(1).expand(len(flat), count, *self.network.shapes[index])
            parameters[index] = views if views.requires_grad else views.requires_grad_()
        of_records = vmap(
            lambda one, *rest: loss(take(one, None), *rest), (0, 0, *axes), randomness="different"
        )
        return of_records, flat.new_zeros(len(flat), count, requires_grad=True), parameters

    def _divisor(self, count: int) -> int:
        return 1

    def _by_record(self, values: Tensor) -> Tensor:
        return values


def _gradients(losses: Tensor, scale: float, inputs: list[Tensor], differentiable: bool) -> Sequence[Tensor]:
    seeds = torch.full_like(losses, scale)
    return torch.autograd.grad(losses, inputs, seeds, create_graph=differentiable, materialize_grads=True)
