"""The same arithmetic with records along the fastest axis of memory.

Small layers have short feature axes, which CPU kernels cannot vectorise. Laid out feature by feature,
one matrix product also serves every path of a first layer.
"""

from collections.abc import Callable
from typing import Any

import torch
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

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: tuple[Any, ...] = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function is functional.cross_entropy and keywords.get("reduction") != "none":
            logits, targets = arguments
            if logits.dim() == 2 and targets.dim() == 1:
                return function(logits.T.unsqueeze(0), targets.unsqueeze(0), **keywords)
        return function(*arguments, **keywords)


def record_product(left: Tensor, right: Tensor) -> Tensor:
    """`left.mT @ right` for (paths, records, width) factors."""
    if left.requires_grad or right.requires_grad:
        return _RecordProduct.apply(left, right)
    return left.mT @ right.squeeze(0)


def sum_of_squares(values: Tensor) -> Tensor:
    """Over the last axis."""
    return _SumOfSquares.apply(values) if values.requires_grad else torch.linalg.vecdot(values, values)


class _RecordProduct(torch.autograd.Function):
    """Its derivatives keep the factors' layouts."""

    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor) -> Tensor:
        context.save_for_backward(left, right)
        return left.mT @ right.squeeze(0)

    @staticmethod
    def backward(context: Any, *pulled: Tensor) -> tuple[Tensor, Tensor | None]:
        left, right = context.saved_tensors
        to_right = _laid_out_like(right, left, pulled[0].mT) if context.needs_input_grad[1] else None
        return _laid_out_like(left, right.squeeze(0), pulled[0].contiguous()), to_right


def _laid_out_like(model: Tensor, records: Tensor, matrix: Tensor) -> Tensor:
    return (matrix @ records.mT).mT if model.stride(1) == 1 else records @ matrix.mT


class _SumOfSquares(torch.autograd.Function):
    """Its derivative takes one pass over the values, where autograd's takes three."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        context.save_for_backward(values)
        return torch.linalg.vecdot(values, values)

    @staticmethod
    def backward(context: Any, *pulled: Tensor) -> Tensor:
        return context.saved_tensors[0] * (2 * pulled[0]).unsqueeze(-1)
