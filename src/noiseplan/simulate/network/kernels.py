"""Which of torch's kernels a design runs: others where they lack a derivative or are slow on small models."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, backends, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import _WeightNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from noiseplan.gradients.isolation.checkpoints import HELPERS
from noiseplan.gradients.isolation.unfused import embedding_bag
from noiseplan.gradients.precision import exact_products

Kernels = dict[Any, Callable[..., Any]]
"""For some of torch's functions, another that computes the same."""


class Replacing(TorchFunctionMode):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._kernels.get(func, func)(*args, **(kwargs or {}))


def kernels_for(model: nn.Module, device: torch.device) -> Kernels:
    """Those that this model may call. Most need none, and are then spared the mode's cost."""
    parts = [part for layer in model.modules() for part in (layer, *layer._forward_pre_hooks.values())]
    kernels: Kernels = {}
    # The first's own kernel has no second derivative, and the other's has a wrong one.
    if any(isinstance(part, nn.EmbeddingBag | WeightNorm | _WeightNorm) for part in parts):
        kernels |= {functional.embedding_bag: embedding_bag, torch._weight_norm: _weight_norm}
    if device.type == "cpu" and any(isinstance(part, nn.Conv2d) for part in parts):
        kernels[functional.max_pool2d] = _pooled_by_channel
    return kernels


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _pooled_by_channel(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """With channels along the fastest axis of memory, a CPU pools several times faster.

    The result has the usual layout again, so a model may still call `view` on it.
    """
    if input.dim() == 4:  # vmap refuses `contiguous(memory_format=channels_last)`.
        input = input.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    return functional.max_pool2d(input, *args, **kwargs).contiguous()


def _linear_by_feature(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if input.dim() != 2 or weight.dim() != 2:
        return functional.linear(input, weight, bias)
    product = (weight @ input.T).T
    return product if bias is None else product + bias


def _cross_entropy_by_feature(input: Tensor, target: Tensor, **options: Any) -> Tensor:
    """Takes (records, classes) logits as one sequence of shape (1, classes, records)."""
    if options.get("reduction") != "none" and (input.dim(), target.dim()) == (2, 1):
        input, target = input.T.unsqueeze(0), target.unsqueeze(0)
    return functional.cross_entropy(input, target, **options)


BY_FEATURE: Kernels = {
    functional.linear: _linear_by_feature,
    functional.cross_entropy: _cross_entropy_by_feature,
}
"""With records along the fastest axis of memory, since a CPU cannot vectorise a small layer's features.

One matrix product then also serves every path of a first layer.
"""


@contextmanager
def unfused() -> Iterator[None]:
    """Fused recurrent kernels have no second derivative, and cuDNN's have no first in eval mode."""
    with _switched(backends.mkldnn, "enabled", False), _switched(backends.cudnn, "enabled", False):
        yield


@contextmanager
def without_checkpoints() -> Iterator[None]:
    """A checkpointed block runs once. By its second run, the model would hold another step's parameters."""

    def unrecorded(block: Any, *_: Any, **__: Any) -> Iterator[None]:
        yield

    direct = SimpleNamespace(apply=lambda block, _, *arguments: block(*arguments))
    with (
        _switched(checkpoint, HELPERS[0], unrecorded),
        _switched(checkpoint, HELPERS[1], direct),
    ):
        yield


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """For checks that compare two ways to one result: TF32 rounds by about as much as they tolerate."""
    with exact_products(device), _switched(backends.cudnn, "enabled", False):  # It convolves in TF32.
        yield


@contextmanager
def _switched(backend: Any, name: str, value: object) -> Iterator[None]:
    """One switch alone. torch's own `flags` resets all of them, and its arguments differ by release."""
    before = getattr(backend, name)
    setattr(backend, name, value)
    try:
        yield
    finally:
        setattr(backend, name, before)
