"""Sums of clipped per-record gradients, differentiable and batched over paths."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.func import vmap

from noiseplan.dynamics.batches import Batch, records_in, take
from noiseplan.dynamics.kernels import unfused
from noiseplan.dynamics.layers import Dense, Gradients, Rule, combine, rule_for
from noiseplan.dynamics.network import Network

Passage = Literal["together", "mapped", "looped"]


@dataclass(frozen=True)
class RecordGradients:
    """One way to get per-record gradients from a network.

    The parameters in `layerwise` get theirs from a layer rule. `records` says how records pass through
    the model: "together" as in training, which needs a rule for every parameter; "mapped" one by one
    under torch.func, where a parameter without a rule gets a view for each record; or "looped" in Python,
    for models that torch.func cannot map.
    """

    network: Network
    records: Passage
    layerwise: frozenset[int]
    maps_paths: bool
    loss_is_mean: bool
    has_dropout: bool

    def __call__(self, flat: Tensor, batch: Batch) -> list[Gradients]:
        """The gradients of each parameter at `flat`, which is (paths, size)."""
        with torch.enable_grad():
            return self._looped(flat, batch) if self.records == "looped" else self._tapped(flat, batch)

    @cached_property
    def _rules(self) -> dict[nn.Module, list[tuple[Rule, str, int]]]:
        rules = defaultdict(list)
        for layer, name, index in self.network.slots:
            if index in self.layerwise and (rule := rule_for(layer)):
                rules[layer].append((rule, name, index))
        return dict(rules)

    def _tapped(self, flat: Tensor, batch: Batch) -> list[Gradients]:
        paths, count = len(flat), records_in(batch)
        mapped = self.records == "mapped"
        parameters = self.network.split(flat)
        own = [index for index in range(len(parameters)) if index not in self.layerwise]
        for index in own:
            views = parameters[index].unsqueeze(1).expand(paths, count, *self.network.shapes[index])
            parameters[index] = views if views.requires_grad else views.requires_grad_()
        called: list[nn.Module] = []

        def run(records: Batch, zero: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
            with self.network.watching(self._rules, zero) as calls:
                loss = self.network.batch_loss(values, take(records, None) if mapped else records)
            called.extend(call.layer for call in calls)
            return loss, *(call.inputs for call in calls), *(call.tap for call in calls)

        forward: Callable[..., Any] = run
        if mapped:
            axes = [None if index in self.layerwise else 0 for index in range(len(parameters))]
            forward = vmap(run, (0, 0, *axes), randomness="different")
        zero = flat.new_zeros((paths, count) if mapped else (paths,), requires_grad=True)
        # vmap draws other dropout masks than a plain call, and a path must not depend on its company.
        alone = paths == 1 and not (self.has_dropout and self.maps_paths)
        if alone:
            losses, *seen = forward(batch, zero[0], *(parameter[0] for parameter in parameters))
        else:  # Paths differ in their noise alone, so they share dropout masks.
            losses, *seen = vmap(partial(forward, batch), randomness="same")(zero, *parameters)
        inputs, taps = seen[: len(called)], seen[len(called) :]
        scale = count if self.loss_is_mean and not mapped else 1
        pulled = _gradients(losses, scale, [*taps, *(parameters[index] for index in own)], flat.requires_grad)

        uses: list[list[Gradients]] = [[] for _ in parameters]
        for layer, given, gradient in zip(called, inputs, pulled, strict=False):
            given = given if flat.requires_grad else given.detach()
            if alone:
                given, gradient = given.unsqueeze(0), gradient.unsqueeze(0)
            elif given.stride(0) == 0:
                given = given[:1]
            if not mapped:
                given, gradient = given.unsqueeze(2), gradient.unsqueeze(2)
            for rule, name, index in self._rules[layer]:
                uses[index].append(rule(layer, given, gradient, name))
        for index, gradient in zip(own, pulled[len(taps) :], strict=True):
            uses[index].append(Dense(gradient.reshape(paths, count, -1)))
        return [
            combine(found) if found else Dense(flat.new_zeros(paths, count, size))
            for found, size in zip(uses, self.network.sizes, strict=True)
        ]

    def _looped(self, flat: Tensor, batch: Batch) -> list[Gradients]:
        [point] = flat if flat.requires_grad else flat.detach().requires_grad_()
        rows: list[Tensor] = []
        with unfused():
            for record in range(records_in(batch)):
                loss = self.network.batch_loss(
                    self.network.split(point), take(batch, slice(record, record + 1))
                )
                rows += _gradients(loss, 1, [point], flat.requires_grad)
        return [Dense(part) for part in torch.stack(rows).unsqueeze(0).split(self.network.sizes, -1)]


def clipped_sum(gradients: list[Gradients], clip: float, smooth: bool) -> Tensor:
    """The sum over records of gradients clipped to norm `clip`: (paths, size)."""
    first, *rest = (part.squared_norms() for part in gradients)
    excess = sum(rest, first) / clip**2
    weights = (excess + 1 if smooth else excess.clamp(min=1)).rsqrt()
    return torch.cat([part.weighted_sum(weights) for part in gradients], 1)


def _gradients(
    losses: Tensor, scale: float, inputs: list[Tensor], differentiable: bool
) -> tuple[Tensor, ...]:
    seeds = torch.full_like(losses, scale)
    return torch.autograd.grad(losses, inputs, seeds, create_graph=differentiable, materialize_grads=True)
