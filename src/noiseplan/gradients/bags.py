"""The rule for `nn.EmbeddingBag`, whose ids can come as one flat list for the whole batch."""

import torch
from torch import Tensor, nn

from noiseplan.gradients.factors import Lookup


def bag_gradients(
    layer: nn.EmbeddingBag,
    backprops: Tensor,
    /,
    input: Tensor,
    offsets: Tensor | None = None,
    per_sample_weights: Tensor | None = None,
) -> Lookup:
    """Each bag is a record. `backprops` is (bags, width), and the arguments after it are the layer's."""
    flat = input.flatten().long()
    if input.ndim == 2 or offsets is None:
        bounds = torch.arange(len(input) + 1, device=flat.device) * input.shape[1]
    else:
        bounds = (
            offsets if layer.include_last_offset else torch.cat([offsets, offsets.new_tensor([len(flat)])])
        )
    places = bounds[:-1, None] + torch.arange(max(1, int(bounds.diff().max())), device=flat.device)
    counted = places < bounds[1:, None]

    def by_bag(values: Tensor) -> Tensor:
        return values.new_zeros(places.shape).masked_scatter_(counted, values[places[counted]])

    ids = by_bag(flat)
    shares = backprops.new_ones(()) if per_sample_weights is None else by_bag(per_sample_weights.flatten())
    if layer.padding_idx is not None:
        counted = counted & (ids != layer.padding_idx)
    shares = shares.to(backprops).where(counted, 0).unsqueeze(2)
    if layer.mode == "mean":
        shares = shares / counted.sum(1).clamp(min=1)[:, None, None]
    elif layer.mode == "max":
        winners = layer.weight[ids].where(counted.unsqueeze(2), -torch.inf).argmax(1, keepdim=True)
        shares = shares * (winners == torch.arange(ids.shape[1], device=ids.device).unsqueeze(1))
    return Lookup((backprops.unsqueeze(1) * shares)[None], ids[None], layer.num_embeddings)
