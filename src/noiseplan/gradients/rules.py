"""Layer rules: a parameter's per-record gradients, from its layer's input and backprop.

The backprop is the loss's gradient at the layer's output. Both have the axes (paths, records) before the
shape that the layer would see for a batch of one record. An input that all paths share has one path.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from noiseplan.gradients.factors import Dense, Gradients, Lookup, Outer

Rule = Callable[[Any, Tensor, Tensor, str], Gradients]
"""From the layer, its input, its backprop and the parameter's name."""


def _by_position(values: Tensor, width: int) -> Tensor:
    return values.reshape(*values.shape[:2], -1, width)


def _summed_over_positions(values: Tensor) -> Dense:
    return Dense(values.squeeze(2) if values.shape[2] == 1 else values.sum(2))


def _linear(layer: nn.Linear, inputs: Tensor, backprops: Tensor, name: str) -> Gradients:
    backprops = _by_position(backprops, layer.out_features)
    if name == "bias":
        return _summed_over_positions(backprops)
    return Outer(backprops, _by_position(inputs, layer.in_features))


def _transposed_linear(layer: Any, inputs: Tensor, backprops: Tensor, name: str) -> Gradients:
    """GPT-2's `Conv1D`, whose weight has a row for each input."""
    backprops = _by_position(backprops, layer.nf)
    if name == "bias":
        return _summed_over_positions(backprops)
    return Outer(_by_position(inputs, inputs.shape[-1]), backprops)


def _convolution(layer: nn.Conv1d | nn.Conv2d, inputs: Tensor, backprops: Tensor, name: str) -> Gradients:
    axes = len(layer.kernel_size)
    backprops = _by_position(backprops.movedim(-axes - 1, -1), layer.out_channels)
    if name == "bias":
        return _summed_over_positions(backprops)
    images = inputs.reshape(-1, *inputs.shape[-axes - 1 :])
    if any(padding := layer._reversed_padding_repeated_twice):
        images = functional.pad(images, padding, layer.padding_mode.replace("zeros", "constant"))
    patches = _patches(layer, images).mT.reshape(*inputs.shape[:2], backprops.shape[2], -1)
    if layer.groups == 1:
        return Outer(backprops, patches)
    groups = zip(backprops.chunk(layer.groups, -1), patches.chunk(layer.groups, -1), strict=True)
    return Dense(torch.cat([Outer(*group).dense() for group in groups], -1))


def _patches(layer: nn.Conv1d | nn.Conv2d, images: Tensor) -> Tensor:
    """(images, entries of a filter, positions)"""
    size, gap, stride = ((1, *values)[-2:] for values in (layer.kernel_size, layer.dilation, layer.stride))
    images = images if len(layer.kernel_size) == 2 else images.unsqueeze(2)
    if images.requires_grad:  # Slower than the views below, but faster to differentiate.
        return functional.unfold(images, size, gap, stride=stride)
    for axis in (0, 1):
        images = images.unfold(2 + axis, (size[axis] - 1) * gap[axis] + 1, stride[axis])[..., :: gap[axis]]
    return images.permute(0, 1, 4, 5, 2, 3).reshape(len(images), -1, images.shape[2:4].numel())


def _embedding(layer: nn.Embedding, inputs: Tensor, backprops: Tensor, name: str) -> Gradients:
    indices = inputs.reshape(*inputs.shape[:2], -1).long()
    backprops = _by_position(backprops, layer.embedding_dim)
    if layer.padding_idx is not None:
        backprops = backprops * (indices != layer.padding_idx).unsqueeze(-1)
    return Lookup(backprops, indices, layer.num_embeddings)


def _layer_norm(layer: nn.LayerNorm, inputs: Tensor, backprops: Tensor, name: str) -> Gradients:
    if name == "weight":
        backprops = backprops * functional.layer_norm(inputs, layer.normalized_shape, eps=layer.eps)
    return _summed_over_positions(_by_position(backprops, torch.Size(layer.normalized_shape).numel()))


def _group_norm(layer: nn.GroupNorm, inputs: Tensor, backprops: Tensor, name: str) -> Gradients:
    if name == "weight":
        normalised = functional.group_norm(inputs.flatten(0, 2), layer.num_groups, eps=layer.eps)
        backprops = backprops * normalised.view_as(inputs)
    return Dense(backprops.reshape(*backprops.shape[:4], -1).sum((2, 4)))


RULES: dict[type[nn.Module], Rule] = {
    nn.Linear: _linear,
    nn.Conv1d: _convolution,
    nn.Conv2d: _convolution,
    nn.Embedding: _embedding,
    nn.LayerNorm: _layer_norm,
    nn.GroupNorm: _group_norm,
}
_COMPUTING = ("forward", "_conv_forward")
_HUGGING_FACE = "transformers.pytorch_utils"


def rule_for(layer: nn.Module) -> Rule | None:
    """The rule for a layer that computes what one of the known types does."""
    transposed = transposed_kind(layer)
    for kind, rule in ({transposed: _transposed_linear} if transposed else RULES).items():
        if isinstance(layer, kind) and all(
            getattr(type(layer), name, None) is getattr(kind, name, None) for name in _COMPUTING
        ):
            return None if is_patched(layer) else rule
    return None


def transposed_kind(layer: Any) -> type[nn.Module] | None:
    """Hugging Face's `Conv1D`, if the layer is one with the usual bias."""
    # A model with such a layer has imported it, and other models should not wait for transformers.
    kind = getattr(sys.modules.get(_HUGGING_FACE), "Conv1D", None)
    is_usual = kind and isinstance(layer, kind) and getattr(layer.bias, "shape", None) == (layer.nf,)
    return kind if is_usual else None


def is_patched(layer: nn.Module) -> bool:
    """Whether a stock layer was made to compute something else, on the instance or on its class."""
    if any(name in vars(layer) for name in _COMPUTING):
        return True
    stock = next(kind for kind in type(layer).__mro__ if "forward" in vars(kind))
    home = getattr(stock.forward, "__globals__", {}).get("__name__", "")  # type: ignore[attr-defined]
    return any(stock.__module__.startswith(x) and not home.startswith(x) for x in ("torch.", _HUGGING_FACE))
