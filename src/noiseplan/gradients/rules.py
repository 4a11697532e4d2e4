"""Layer rules: a parameter's per-record gradients, from its layer's input and backprop.

The backprop is the loss's gradient at the layer's output. Both have the axes (paths, records) before the
shape that the layer would see for a batch of one record. There is always one path here.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from noiseplan.gradients.factors import Dense, Gradients, Lookup, Outer
from noiseplan.gradients.products import wide_type


def _by_position(values: Tensor, width: int | None = None) -> Tensor:
    return values.reshape(*values.shape[:2], -1, width or values.shape[-1])


def _summed_over_positions(values: Tensor) -> Dense:
    return Dense(values.squeeze(2) if values.shape[2] == 1 else values.sum(2, dtype=wide_type(values)))


def written(_: object, gradients: Tensor) -> Gradients:
    """For a parameter of which each record had its own copy."""
    return Dense(gradients.reshape(*gradients.shape[:2], -1))


def bias(_: object, backprops: Tensor) -> Gradients:
    return _summed_over_positions(_by_position(backprops))


def linear(inputs: Tensor, backprops: Tensor) -> Gradients:
    return Outer(_by_position(backprops), _by_position(inputs))


def transposed_linear(inputs: Tensor, backprops: Tensor) -> Gradients:
    """For a weight with a row for each input, as in GPT-2's `Conv1D`."""
    return Outer(_by_position(inputs), _by_position(backprops))


def lookup(inputs: Tensor, backprops: Tensor, height: int, padding: int | None) -> Gradients:
    indices, backprops = inputs.reshape(*inputs.shape[:2], -1).long(), _by_position(backprops)
    if padding is not None:
        backprops = backprops * (indices != padding).unsqueeze(-1)
    return Lookup(backprops, indices, height)


def layer_norm(inputs: Tensor | None, backprops: Tensor, shape: Sequence[int], eps: float) -> Gradients:
    """The weight's gradients, or with no inputs the bias's."""
    if inputs is not None:
        backprops = backprops * functional.layer_norm(inputs, shape, eps=eps)
    return _summed_over_positions(_by_position(backprops, torch.Size(shape).numel()))


class Window(NamedTuple):
    """How a convolution in one or two dimensions reads its input."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]
    """As `functional.pad` takes it."""
    groups: int

    @classmethod
    def of(cls, size: Sequence[int], stride: Any, padding: Any, dilation: Any, groups: int) -> "Window":
        """From the arguments of `functional.conv2d`."""

        def for_each_axis(value: Any) -> tuple[int, ...]:
            values = tuple(value) if isinstance(value, Sequence) else (value,)
            return values * (len(size) // len(values))

        if padding == "same":
            totals = [gap * (each - 1) for gap, each in zip(for_each_axis(dilation), size, strict=True)]
        else:
            totals = [2 * each for each in for_each_axis(0 if padding == "valid" else padding)]
        sides = tuple(side for total in totals[::-1] for side in (total // 2, total - total // 2))
        return cls(tuple(size), for_each_axis(stride), for_each_axis(dilation), sides, groups)

    def bias(self, _: object, backprops: Tensor) -> Gradients:
        return bias(None, backprops.movedim(-len(self.size) - 1, -1))

    def weight(self, inputs: Tensor, backprops: Tensor) -> Gradients:
        backprops = _by_position(backprops.movedim(-len(self.size) - 1, -1))
        images = inputs.reshape(-1, *inputs.shape[-len(self.size) - 1 :])
        if any(self.padding):
            images = functional.pad(images, self.padding)
        patches = self._patches(images).mT.reshape(*inputs.shape[:2], backprops.shape[2], -1)
        if self.groups == 1:
            return Outer(backprops, patches)
        by_group = (x.unflatten(3, (self.groups, -1)).transpose(2, 3) for x in (backprops, patches))
        return Dense(Outer(*by_group).dense())

    def _patches(self, images: Tensor) -> Tensor:
        """(images, entries of a filter, positions)"""
        size, gap, stride = ((1, *values)[-2:] for values in (self.size, self.dilation, self.stride))
        images = images if len(self.size) == 2 else images.unsqueeze(2)
        if images.requires_grad:  # Slower than the views below, but faster to differentiate.
            return functional.unfold(images, size, gap, stride=stride)
        for axis in (0, 1):
            images = images.unfold(2 + axis, (size[axis] - 1) * gap[axis] + 1, stride[axis])[
                ..., :: gap[axis]
            ]
        return images.permute(0, 1, 4, 5, 2, 3).reshape(len(images), -1, images.shape[2:4].numel())
