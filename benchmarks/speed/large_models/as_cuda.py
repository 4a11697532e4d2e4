"""Makes the CPU issue the operations that CUDA would, where the two differ."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.library import _scoped_library
from torch.utils._pytree import tree_leaves, tree_map

from benchmarks.speed.large_models import roofline
from benchmarks.speed.large_models.tally import Tally
from noiseplan.training.noise.stream import NoiseStream

aten = torch.ops.aten
IN_FLOAT32 = [
    *(aten.layer_norm.default, aten.native_layer_norm.default, aten.softmax.int, aten.log_softmax.int),
    *(aten.pow.Tensor_Scalar, aten.rsqrt.default, aten.exp.default, aten.log.default),
]
"""Of what these models use, autocast takes these in float32 on CUDA alone."""
NOISE_OPERATIONS = 55
"""On integers, for an entry of noise."""


@contextmanager
def cuda_operations() -> Iterator[None]:
    """For hollow runs only."""
    with _scoped_library("aten", "IMPL") as library, patch.object(torch._VF, "dropout", dropout, create=True):
        library.impl("scaled_dot_product_attention", attention, "AutogradCPU")
        for operation in IN_FLOAT32:
            library.impl(operation, partial(in_float32, operation), "AutocastCPU")
        yield


def in_float32(operation: Any, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast("cpu", enabled=False):
        return operation(
            *(x.float() if getattr(x, "dtype", None) == torch.bfloat16 else x for x in args), **kwargs
        )


def dropout(values: Tensor, p: float, training: bool) -> Tensor:
    return torch.native_dropout(values, p, True)[0] if training and p else values


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if mask is None:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[
            0
        ]
    bias = mask.to(query.dtype).expand(*query.shape[:-1], key.shape[-2])
    fused = aten._scaled_dot_product_efficient_attention
    return fused(query, key, value, bias, True, dropout_p, is_causal, scale=scale)[0]


@contextmanager
def declared_kernels(tally: Tally, *, with_opake: bool) -> Iterator[None]:
    """No dispatch mode sees into a Triton kernel, so these two are charged by what they are known to do."""

    def add(stream: NoiseStream, step: int, total: Tensor, scale: float) -> None:
        rows = stream._strategy.memory
        charge_noise(total, passes=2 + rows + bool(rows))

    def independent(stream: NoiseStream, step: int, like: Tensor) -> Tensor:
        charge_noise(like, passes=1)
        return torch.empty_like(like)

    def charge_noise(values: Tensor, passes: int) -> None:
        moved, work = passes * values.nbytes, NOISE_OPERATIONS * values.numel()
        tally.charge("declared: noise", max(moved / roofline.BYTES, work / roofline.INTEGER_OPERATIONS))

    def clip_and_sum(gradients: Any, *_: Any, **__: Any) -> tuple:
        """One pass over the records' gradients for their norms, and one for their sum."""
        sums = tree_map(lambda x: x.new_empty(x.shape[1:]), gradients)
        moved = 2 * roofline.size_of(tree_leaves(gradients)) + roofline.size_of(tree_leaves(sums))
        tally.charge("declared: clipping", moved / roofline.BYTES)
        return sums, tree_map(lambda x: x.new_empty(()), gradients), (), (), ()

    with ExitStack() as stack:
        stack.enter_context(
            patch.multiple(NoiseStream, add=add, independent=independent, prepare=lambda *_: None)
        )
        if with_opake:
            stack.enter_context(
                patch("opake.api.engine.clipping._clipped_fun._stream_clip_and_sum", clip_and_sum)
            )
        yield
