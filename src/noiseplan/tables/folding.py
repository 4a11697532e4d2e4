"""Folds the standardising into the layers at a model's two ends."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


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

    @property
    def inverse(self) -> "Scales":
        return Scales(-self.shift / self.divisor, 1 / self.divisor, self.is_centred)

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
        inputs = self.readers[0].in_features if self.readers else 0
        return inputs, self.writer.out_features if self.writer else 0

    @property
    def layers(self) -> list[nn.Linear]:
        return [*self.readers, *filter(None, [self.writer])]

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
            layer.weight.copy_(exact(layer.weight) / inputs.divisor)
            if inputs.is_centred:  # From the rounded weight, or a large offset would magnify its rounding.
                layer.bias.copy_(exact(layer.bias) - exact(layer.weight) @ inputs.shift)
        if last := self.writer:
            last.weight.copy_(exact(last.weight) * targets.divisor[:, None])
            if last.bias is not None:
                last.bias.copy_(exact(last.bias) * targets.divisor + targets.shift)

    def unfold(self, inputs: Scales, targets: Scales) -> None:
        """The inverse of `fold`: a model of raw values becomes the same model of standardised ones."""
        self.fold(inputs.inverse, targets.inverse)

    def largest_output(self) -> float:
        """About the size of what one of these layers gives, if what it reads has a size of 1."""
        squares = (sum(exact(p).square().sum() for p in x.parameters()) / x.out_features for x in self.layers)
        return float(max(squares)) ** 0.5

    def snapshot(self) -> Callable[[], None]:
        """Gives a function that puts these layers' weights back."""
        weights = [parameter.detach() for layer in self.layers for parameter in layer.parameters()]
        return partial(torch._foreach_copy_, weights, [each.clone() for each in weights])

    def fill_missing(self, means: Tensor) -> None:
        for layer in self.readers:
            layer.register_forward_pre_hook(partial(filled, means), prepend=True)


def filled(means: Tensor, layer: nn.Module, arguments: tuple[Tensor]) -> Tensor:
    """A hook. Pickled models name it, so it can never move."""
    [values] = arguments
    return torch.where(values.isfinite(), values, means.to(values))


def exact(values: Any) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64, device="cpu").detach()
