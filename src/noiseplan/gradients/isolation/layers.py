"""The layers that run on a whole group's tensors, outside the map, and keep their gradients as factors.

Each is known to keep the rows of its first dimension apart. They are recognised as torch's functions, so it
does not matter which module calls them. A function here returns None for a call that it does not cover.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_batchedtensor
from torch.nn import functional

from noiseplan.gradients import rules
from noiseplan.gradients.isolation.tapping import Tapping
from noiseplan.gradients.losses import reduction_of


def linear(run: Tapping, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    return run.layer(functional.linear, input, (weight, rules.linear), (bias, rules.bias), is_cast=True)


def addmm(run: Tapping, input: Tensor, mat1: Tensor, mat2: Tensor, **scales: Any) -> Tensor | None:
    """As GPT-2 writes a linear layer, whose weight has a row for each input."""

    def compute(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.linear(rows, weight.T, bias)

    if scales or mat1.ndim != 2 or mat2.ndim != 2 or input.shape != mat2.shape[1:]:
        return None
    return run.layer(compute, mat1, (mat2, rules.transposed_linear), (input, rules.bias), is_cast=True)


def convolution(
    func: Callable[..., Tensor],
    run: Tapping,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    def compute(images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        leading = images.shape[: 1 - weight.ndim]
        found = func(images.flatten(0, len(leading) - 1), weight, bias, stride, padding, dilation, groups)
        return found.unflatten(0, leading)

    if input.ndim not in (weight.ndim, weight.ndim - 1):
        return None
    window = rules.Window.of(weight.shape[2:], stride, padding, dilation, groups)
    return run.layer(compute, input, (weight, window.weight), (bias, window.bias), is_cast=True)


def layer_norm(
    run: Tapping,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor | None:
    def compute(rows: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return functional.layer_norm(rows, normalized_shape, weight, bias, eps)

    if input.ndim < len(normalized_shape):  # The whole tensor's last axes would include the records'.
        return None
    rule = partial(rules.layer_norm, shape=normalized_shape, eps=eps)
    return run.layer(compute, input, (weight, rule), (bias, lambda _, backprops: rule(None, backprops)))


def embedding(
    run: Tapping, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any
) -> Tensor | None:
    padding = None if padding_idx is None else padding_idx % len(weight)
    rule = partial(rules.lookup, height=len(weight), padding=padding)
    compute = partial(functional.embedding, padding_idx=padding)
    found = None if options.get("scale_grad_by_freq") else run.layer(compute, input, (weight, rule))
    if found is None:
        check_ids(run, weight, input)
    return found


def check_ids(run: Tapping, weight: Tensor, indices: Tensor, *_: Any, **__: Any) -> None:
    """The map joins the records' own tables into one, so an id outside a record's would read another's."""
    if is_batchedtensor(weight):
        height = len(weight)
        with run.outside():
            if (((ids := run.whole(indices)) < 0) | (ids >= height)).any():
                raise IndexError("An id is outside its embedding's table")


def attention(
    run: Tapping, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any
) -> Tensor | None:
    """Under the map, torch's fused kernels would take one record at a time, and autocast would miss them."""
    if not run.is_mapped or not all(x.ndim > 2 and x.shape[:1] == query.shape[:1] for x in (key, value)):
        return None
    if not query.ndim == key.ndim == value.ndim >= getattr(attn_mask, "ndim", 0):
        return None
    if attn_mask is not None:
        attn_mask = attn_mask[(None,) * (query.ndim - attn_mask.ndim)]
        attn_mask = attn_mask.expand(len(query), *attn_mask.shape[1:])
    with run.outside():
        parts = query, key, value, attn_mask
        whole: list[Any] = [x if x is None else run.whole(x).flatten(0, 1) for x in parts]
        found = functional.scaled_dot_product_attention(*whole, *args, **kwargs)
        found = found.unflatten(0, (run.size, len(query)))
    return run.own(found, is_drawn=bool(args[0] if args else kwargs.get("dropout_p")))


def cross_entropy(run: Tapping, input: Tensor, target: Tensor, **options: Any) -> Tensor | None:
    """For each row. Under the map, its backward pass would take more passes over the logits."""
    is_plain = reduction_of(functional.cross_entropy, options) == "none" and options.get("weight") is None
    if not (is_plain and is_batchedtensor(input) and (input.ndim, target.ndim) == (2, 1)):
        return None
    with run.outside():
        logits, labels = (run.whole(x).flatten(0, 1) for x in (input, target))
        found = functional.cross_entropy(logits, labels, **options).unflatten(0, (run.size, -1))
    return run.own(found)


LAYERS: dict[Any, Callable[..., Tensor | None]] = {
    functional.linear: linear,
    torch.addmm: addmm,
    torch.conv1d: partial(convolution, torch.conv1d),
    torch.conv2d: partial(convolution, torch.conv2d),
    functional.layer_norm: layer_norm,
    functional.cross_entropy: cross_entropy,
    functional.embedding: embedding,
    torch.embedding: check_ids,
    functional.scaled_dot_product_attention: attention,
}
