"""Finds the layers at a model's two ends, and folds the standardising into them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from noiseplan.simulate.network.copying import copy_of
from noiseplan.simulate.network.trials import MODEL_FAILURES

PROBES = 4


@dataclass(frozen=True)
class Scales:
    """Of some columns, in float64."""

    means: Tensor
    spreads: Tensor
    is_centred: bool = True
    """A layer with no bias could not undo a shift, so its columns are only divided."""

    @property
    def shift(self) -> Tensor:
        return self.means * self.is_centred

    @property
    def divisor(self) -> Tensor:
        return self.spreads if self.is_centred else self.spreads.hypot(self.means)

    def standardised(self, values: Tensor) -> Tensor:
        """Of (records, columns). A missing value becomes its column's mean."""
        values = values.to(self.means)
        return (torch.where(values.isfinite(), values, self.means) - self.shift) / self.divisor


@dataclass(frozen=True)
class Ends:
    """The trained Linear layers that alone read a model's inputs, and the one that gives its outputs."""

    readers: tuple[nn.Linear, ...] = ()
    writer: nn.Linear | None = None

    @property
    def widths(self) -> tuple[int, int]:
        """The input columns and the target columns that they can take up."""
        return self.readers[
            0
        ].in_features if self.readers else 0, self.writer.out_features if self.writer else 0

    def scales(self, means: Tensor, spreads: Tensor) -> tuple[Scales, Scales]:
        """Of the inputs and of the targets, from those of all the columns."""
        have_bias = (
            all(each.bias is not None for each in self.readers),
            getattr(self.writer, "bias", 0) is not None,
        )
        inputs, targets = map(Scales, means.split(self.widths), spreads.split(self.widths), have_bias)
        return inputs, targets

    @torch.no_grad()
    def fold(self, inputs: Scales, targets: Scales) -> None:
        for layer in self.readers:
            layer.weight.copy_(_exact(layer.weight) / inputs.divisor)
            if inputs.is_centred:  # From the rounded weight, or a large offset would magnify its rounding.
                layer.bias.copy_(_exact(layer.bias) - _exact(layer.weight) @ inputs.shift)
        if last := self.writer:
            last.weight.copy_(_exact(last.weight) * targets.divisor[:, None])
            if last.bias is not None:
                last.bias.copy_(_exact(last.bias) * targets.divisor + targets.shift)

    def fill_missing(self, means: Tensor) -> None:
        for layer in self.readers:
            layer.register_forward_pre_hook(partial(filled, means), prepend=True)


def filled(means: Tensor, layer: nn.Module, arguments: tuple[Tensor]) -> Tensor:
    """A hook. Pickled models name it, so it can never move."""
    [values] = arguments
    return torch.where(values.isfinite(), values, means.to(values))


def _exact(parameter: Tensor) -> Tensor:
    return parameter.detach().cpu().double()


def ends_of(model: nn.Module, like: Tensor, *, inputs: bool, targets: int) -> Ends:
    """The ends for which folding changes nothing, on random inputs of the shape and type of `like`.

    `inputs` asks for the readers, and `targets` for a writer of so many columns.
    """
    trial, random = copy_of(model).eval(), torch.Generator("cpu").manual_seed(0)
    own = dict(zip(trial.modules(), model.modules(), strict=True))

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random, device="cpu", dtype=torch.float64)

    probes = (normal(PROBES, *like.shape) * like.is_floating_point()).to(like)
    try:
        with torch.no_grad():
            for parameter in filter(lambda each: each.requires_grad, trial.parameters()):
                parameter.add_(0.1 * normal(*parameter.shape).to(parameter))  # Zeros would hide a path.
            found = _candidates(trial, probes)
            # Each fold changes the copy, and the inputs' leaves it as good for the targets'.
            is_read = inputs and found.readers and _folds(trial, replace(found, writer=None), probes, normal)
            is_written = found.widths[1] == targets > 0 and _folds(
                trial, Ends((), found.writer), probes, normal
            )
    except MODEL_FAILURES:  # Training names the cause, if it fails too.
        return Ends()
    readers: Any = tuple(own[layer] for layer in found.readers) if is_read else ()
    writer: Any = own[found.writer] if found.writer and is_written else None
    return Ends(readers, writer)


def _candidates(model: nn.Module, probes: Tensor) -> Ends:
    calls: list[tuple[nn.Linear, Tensor, Tensor]] = []
    for layer in model.modules():
        is_plain = type(layer) is nn.Linear and "weight" in layer._parameters  # Pruning computes it afresh.
        if is_plain and all(each.requires_grad for each in layer.parameters()):
            layer.register_forward_hook(lambda own, read, out: calls.append((own, read[0], out.clone())))
    outputs = model(probes)
    readers = dict.fromkeys(layer for layer, read, _ in calls if read.equal(probes.flatten(1)))
    writers = (
        layer
        for layer, _, out in calls
        if torch.is_tensor(outputs) and out.flatten().equal(outputs.flatten())
    )
    return Ends(tuple(readers), next(writers, None))


def _folds(model: nn.Module, ends: Ends, probes: Tensor, normal: Callable[..., Tensor]) -> bool:
    width = sum(ends.widths)
    inputs, targets = ends.scales(normal(width), 1 + normal(width).abs())
    expected = model(inputs.standardised(probes).to(probes) if ends.readers else probes).cpu().double()
    ends.fold(inputs, targets)
    found = model(probes).cpu().double()
    if ends.writer:
        found = targets.standardised(found.reshape(PROBES, -1))
    return bool((found.flatten() - expected.flatten()).norm() <= 1e-3 * expected.norm())
