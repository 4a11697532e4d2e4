"""Sums of clipped per-record gradients. Each parameter's gradients come as `factors.py` holds them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from noiseplan.gradients.bounds import bounds_of, by_width
from noiseplan.gradients.factors import Dense, Gradients, Lookup, Outer, Tied, without
from noiseplan.gradients.forms import SMALL
from noiseplan.gradients.products import wide_product, wide_type

MOST_BUNDLED = 2**21
"""Entries, over all records. To copy a larger gradient costs more than its own few operations do."""


def clipped_sum(gradients: Sequence[Gradients], clip: float, smooth: bool) -> Tensor:
    """For a design: differentiable, of shape (paths, entries of all the parameters)."""
    first, *rest = (part.squared_norms() for part in gradients)
    weights = _weights(sum(rest, first) / clip**2, smooth)
    return torch.cat([part.weighted_sum(weights) for part in gradients], 1)


class Clipped:
    """For training: sums to which no record adds more than `clip`, whatever it holds.

    Each gradient must be in its `cheapest` form. Nothing here makes the host wait for a device.

    `shares` names, for each parameter, one of several equal shares of the squared clip. Each share is then
    clipped by itself.
    """

    def __init__(
        self,
        gradients: Mapping[int, Gradients],
        clip: float,
        smooth: bool,
        shares: Sequence[int] | None = None,
    ) -> None:
        self._sizes, self._parts = _bundled(gradients, 0 if shares else SMALL)
        self._places = {index: place for place, sizes in enumerate(self._sizes) for index in sizes}
        bounds = bounds_of(self._parts)
        device, zeros = bounds[0].square.device, torch.zeros_like(bounds[0].square)
        squares, drifts = (
            torch.stack([zeros if x is None else x.to(device) for x in column])
            for column in zip(*bounds, strict=True)
        )
        if shares:
            names = [shares[index] for [index] in self._sizes]
            squares, drifts = (_pooled(values, names) for values in (squares, drifts))
        else:
            squares, drifts = squares.sum(0, keepdim=True), drifts.sum(0, keepdim=True)
        excess = (squares.sqrt() + drifts.sqrt()).square() * (len(set(shares or [0])) / clip**2)
        self.broken = ~excess.isfinite().all(0)
        """The records whose gradients overflow or hold a NaN. They add nothing."""
        self._weights = _weights(excess, smooth).masked_fill(self.broken, 0)
        self._rounded: dict[torch.dtype, Tensor] = {}
        self._waiting: dict[int, Tensor] = {}

    def __contains__(self, index: int) -> bool:
        return index in self._places

    def take_sum(self, index: int, may_be_broken: bool) -> Tensor:
        """One parameter's, flat. Unless `may_be_broken`, the caller has seen that no record is `broken`."""
        if index not in self._waiting:
            part, sizes = self._parts[place := self._places[index]], self._sizes[place]
            part = without(part, self.broken) if may_be_broken else part
            total = _weighted_sum(part, self._weights_for(part)[place % len(self._weights)])
            pieces = total.split(list(sizes.values())) if len(sizes) > 1 else [total]
            self._waiting |= zip(sizes, pieces, strict=True)
        return self._waiting.pop(index)

    def _weights_for(self, part: Gradients) -> Tensor:
        """In the type of the values that they multiply, and rounded down if that is a short one."""
        like = next(iter(vars(part.head if isinstance(part, Tied) else part).values()))
        if like.dtype not in self._rounded:
            near = self._weights.to(like.dtype)
            if like.dtype != wide_type(like):
                near = near.where(near <= self._weights, near.nextafter(torch.zeros_like(near)))
            self._rounded[like.dtype] = near
        return self._rounded[like.dtype].to(like.device)


def _bundled(gradients: Mapping[int, Gradients], small: int) -> tuple[list[dict[int, int]], list[Gradients]]:
    """Joins a device's small written gradients into one. Also gives whose entries each part holds."""
    sizes: list[dict[int, int]] = []
    parts: list[Gradients] = []
    bundles: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for index, part in gradients.items():
        if is_small := isinstance(part, Dense) and part.values.shape[2] <= small:
            part = Dense(part.dense().to(wide_type(part.dense())))
        if is_small and part.dense().numel() <= MOST_BUNDLED:
            bundles[part.dense().device][index] = part.dense()
        else:
            sizes.append({index: -1})
            parts.append(part)
    for bundle in bundles.values():
        sizes.append({index: values.shape[2] for index, values in bundle.items()})
        parts.append(Dense(torch.cat(list(bundle.values()), 2)))
    return sizes, parts


def _pooled(values: Tensor, names: list[int]) -> Tensor:
    """Gives each row the sum of those that have its name."""
    if len(set(names)) == len(names):
        return values
    sums: dict[int, Tensor] = {}
    for name, row in zip(names, values, strict=True):
        sums[name] = sums[name] + row if name in sums else row
    return torch.stack([sums[name] for name in names])


def _weighted_sum(part: Gradients, weights: Tensor) -> Tensor:
    """Products of the given values are added up in at least single precision."""
    if isinstance(part, Dense):
        return wide_product(weights[None], part.values[0]).flatten()
    if isinstance(part, Lookup):
        return part.weighted_sum(weights[None]).flatten()
    layer = part if isinstance(part, Outer) else part.head
    narrow, factors = by_width(layer)[0], [layer.backprops, layer.activations]
    place = 1 if narrow is layer.activations else 0
    factors[place] = narrow * weights[:, None, None]
    total = wide_product(factors[0].flatten(0, 2).T, factors[1].flatten(0, 2))
    if isinstance(part, Tied):
        backprops = (part.table.backprops * weights[:, None, None]).flatten(0, 2)
        total.index_add_(0, part.table.rows.flatten(), backprops.to(total.dtype))
    return total.flatten()


def _weights(excess: Tensor, smooth: bool) -> Tensor:
    """From squared norms, in units of the squared clip."""
    return (excess + 1 if smooth else excess.clamp(min=1)).rsqrt()
