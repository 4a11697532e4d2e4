"""Two kernels, written out. `EmbeddingBag`'s has no second derivative, and weight norm's has a wrong one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import _WeightNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from noiseplan.gradients.isolation.unfused import embedding_bag


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


_WRITTEN_OUT: dict[Any, Callable[..., Tensor]] = {
    functional.embedding_bag: embedding_bag,
    torch._weight_norm: _weight_norm,
}


class Unfusing(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _WRITTEN_OUT.get(func, func)(*args, **(kwargs or {}))


def needs_unfusing(layer: nn.Module) -> bool:
    parts = layer, *layer._forward_pre_hooks.values()
    return any(isinstance(part, nn.EmbeddingBag | WeightNorm | _WeightNorm) for part in parts)
