"""`EmbeddingBag` as a lookup and a reduction. Its own kernel has no second derivative."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class PlainBags(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (embedding_bag if func is functional.embedding_bag else func)(*args, **(kwargs or {}))


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    rows = functional.embedding(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.unsqueeze(-1)
    counted = input != (-1 if padding_idx is None else padding_idx % len(weight))
    if offsets is not None:  # As a table with a row for each bag.
        bounds = offsets if include_last_offset else torch.cat([offsets, offsets.new_tensor([len(input)])])
        places = bounds[:-1, None] + torch.arange(max(1, int(bounds.diff().max())), device=input.device)
        is_inside = places < bounds[1:, None]
        places = places.where(is_inside, len(input))
        rows = functional.pad(rows, (0, 0, 0, 1))[places]
        counted = functional.pad(counted, (0, 1))[places]
    counted = counted.unsqueeze(-1)
    if mode == "max":
        return rows.where(counted, -torch.inf).amax(-2).where(counted.any(-2), 0)
    total = rows.where(counted, 0).sum(-2)
    return total if mode == "sum" else total / counted.sum(-2).clamp(min=1)
