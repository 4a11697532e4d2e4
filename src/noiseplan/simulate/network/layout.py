"""The same arithmetic with records along the fastest axis of memory.

Small layers have short feature axes, which CPU kernels cannot vectorise. Laid out feature by feature,
one matrix product also serves every path of a first layer.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def linear_by_feature(layer: nn.Linear, input: Tensor) -> Tensor:
    if input.dim() != 2:
        return functional.linear(input, layer.weight, layer.bias)
    product = (layer.weight @ input.T).T
    return product if layer.bias is None else product + layer.bias


class CrossEntropyByFeature(TorchFunctionMode):
    """Hands cross-entropy its (records, classes) logits as one sequence of shape (1, classes, records)."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.cross_entropy and kwargs.get("reduction") != "none":
            logits, targets = args
            if logits.dim() == 2 and targets.dim() == 1:
                return func(logits.T.unsqueeze(0), targets.unsqueeze(0), **kwargs)
        return func(*args, **kwargs)
