"""The products that clipping spends its time on. A design's have derivatives cheaper than autograd's."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

ALIGNMENT = 8
"""A GPU's fastest products need widths that are multiples of this."""


def wide_type(values: Tensor) -> torch.dtype:
    return torch.promote_types(values.dtype, torch.float32)


def wide_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, added up in at least single precision. Products of bfloat16 values are exact in it."""
    dtype = wide_type(left)
    if left.dtype != dtype:
        with suppress(NotImplementedError, TypeError):  # Only CUDA has these, from torch 2.8.
            return (torch.mm if left.ndim == 2 else torch.bmm)(left, right, out_dtype=dtype)
    return left.to(dtype) @ right.to(dtype)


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


def _laid_out_like(template: Tensor, records: Tensor, matrix: Tensor) -> Tensor:
    return (matrix @ records.mT).mT if template.stride(1) == 1 else records @ matrix.mT


class _SumOfSquares(torch.autograd.Function):
    """Its derivative takes one pass over the values, where autograd's takes three."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        context.save_for_backward(values)
        return torch.linalg.vecdot(values, values)

    @staticmethod
    def backward(context: Any, *pulled: Tensor) -> Tensor:
        return context.saved_tensors[0] * (2 * pulled[0]).unsqueeze(-1)


def in_double(values: Tensor) -> Tensor:
    """For products that must not lose digits. MPS has no double precision, so the CPU stands in."""
    return (values.cpu() if values.is_mps else values).double()
