"""Two ways to a batch's per-record gradients, differentiably: training's own, and a faster one."""

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import vmap

from noiseplan.gradients.clipping import clipped_sum
from noiseplan.gradients.factors import Dense, Gradients, combine
from noiseplan.simulate.batches import Batch, records_in
from noiseplan.simulate.descent import Differentiator
from noiseplan.simulate.network.isolated import Isolated
from noiseplan.simulate.training.perceptron import Perceptron


@dataclass(frozen=True)
class RecordGradients(Differentiator, ABC):
    maps_paths: bool
    """Whether several paths can pass at once."""

    @abstractmethod
    def __call__(self, flat: Tensor, batch: Batch) -> list[list[Gradients]]:
        """For each cohort of the records, each parameter's gradients at `flat`, which is (paths, size)."""

    def clipped_sum(self, flat: Tensor, batch: Batch, clip: float, smooth: bool) -> Tensor:
        return reduce(torch.add, (clipped_sum(cohort, clip, smooth) for cohort in self(flat, batch)))


@dataclass(frozen=True)
class Alone(RecordGradients):
    """Each record as a batch of its own, as in training. It takes one path."""

    isolated: Isolated

    def __call__(self, flat: Tensor, batch: Batch) -> list[list[Gradients]]:
        [point] = flat
        return self.isolated.record_gradients(point, batch)


class Together(RecordGradients):
    """The whole batch at once. Every parameter needs a rule, and every layer's rows must be the records."""

    @torch.enable_grad()
    def __call__(self, flat: Tensor, batch: Batch) -> list[list[Gradients]]:
        count, layers = records_in(batch), list[nn.Module]()
        zero, parameters = flat.new_zeros(len(flat), requires_grad=True), self.network.split(flat)
        forward = partial(self._tapped_loss, layers, batch)
        # vmap draws other dropout masks than a plain call, and a path must not depend on its company.
        is_single = len(flat) == 1 and not (self.has_dropout and self.maps_paths)
        if is_single:
            losses, inputs, taps = forward(zero[0], *(parameter[0] for parameter in parameters))
        else:  # Paths differ in their noise alone, so they share dropout masks.
            losses, inputs, taps = vmap(forward, randomness="same")(zero, *parameters)
        seeds = torch.full_like(losses, count if self.loss_is_mean else 1)
        found = torch.autograd.grad(
            losses, taps, seeds, create_graph=flat.requires_grad, materialize_grads=True
        )

        uses: list[list[Gradients]] = [[] for _ in parameters]
        for layer, given, backprops in zip(layers, inputs, found, strict=True):
            given = given if flat.requires_grad else given.detach()
            if is_single:
                given, backprops = given.unsqueeze(0), backprops.unsqueeze(0)
            elif given.stride(0) == 0:  # the same on every path
                given = given[:1]
            for name, index in self._slots[layer]:
                rule = self.network.rules[layer]
                uses[index].append(rule(layer, given.unsqueeze(2), backprops.unsqueeze(2), name))
        pairs = zip(uses, self.network.sizes, strict=True)
        return [[combine(used) if used else Dense(flat.new_zeros(len(flat), count, n)) for used, n in pairs]]

    def clipped_sum(self, flat: Tensor, batch: Batch, clip: float, smooth: bool) -> Tensor:
        if self._perceptron and self._perceptron.takes(batch):
            return self._perceptron.clipped_sum(flat, batch, clip, smooth)
        return super().clipped_sum(flat, batch, clip, smooth)

    @cached_property
    def _perceptron(self) -> Perceptron | None:
        return None if self.has_dropout else Perceptron.of(self.network, self.loss_is_mean)

    @cached_property
    def _slots(self) -> dict[nn.Module, list[tuple[str, int]]]:
        slots = defaultdict(list)
        for layer, name, index in self.network.slots:
            slots[layer].append((name, index))
        return dict(slots)

    def _tapped_loss(self, layers: list[nn.Module], batch: Batch, zero: Tensor, *parameters: Tensor) -> Any:
        """One path's loss, and the inputs and taps of the trained layers, which are added to `layers`."""
        with self.network.watching(self._slots, zero) as calls:
            loss = self.network.batch_loss(parameters, batch)
        layers += [call.layer for call in calls]
        return loss, [call.inputs for call in calls], [call.tap for call in calls]
