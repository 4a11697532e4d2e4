"""Chooses, layer by layer, the cheaper form for a training step: the factors, or the gradients written out.

The choice reads a record's own shapes alone, so no record changes how another is rounded.
"""

from collections.abc import Sequence
from functools import reduce

import torch

from noiseplan.gradients.factors import Dense, Gradients, Lookup, Outer, Tied, joined
from noiseplan.gradients.products import wide_product, wide_type

TINY = 2**14
"""A layer with no more entries is always written out, which is exact and takes fewer operations."""
SMALL = 2**17
"""A gradient with no more entries is kept in single precision, and clipped together with its like."""


def cheapest(uses: Sequence[Gradients]) -> Gradients:
    """The sum of a parameter's uses."""
    tables, layers = [x for x in uses if isinstance(x, Lookup)], [x for x in uses if isinstance(x, Outer)]
    if len(tables) + len(layers) < len(uses):
        return written(uses)
    if not layers:
        return merged(joined(tables))
    layer = _in_one_type(joined(layers))
    if tables:
        return written(uses) if _entries(layer) <= TINY else Tied(merged(joined(tables)), layer)
    return written([layer]) if is_cheaper_written(layer, TINY) else layer


def is_cheaper_written(layer: Outer, free_entries: int = 0) -> bool:
    """For T positions and widths i and o, Gram matrices take T^2 (i + o) products, and writing out T i o.

    But the first are thrown away, and the second is also the weight gradient. So it wins until it takes
    about twice the factors' memory.
    """
    positions, widths = layer.backprops.shape[2], layer.backprops.shape[3] + layer.activations.shape[3]
    return positions > 1 and _entries(layer) <= max(free_entries, 2 * positions * widths)


def written(uses: Sequence[Gradients]) -> Dense:
    def values(use: Gradients) -> torch.Tensor:
        if isinstance(use, Outer) and _entries(use := _in_one_type(use)) <= SMALL:
            return wide_product(use.backprops[0].mT, use.activations[0]).flatten(1)[None]
        return use.dense()

    return Dense(reduce(torch.add, map(values, uses)))


def merged(table: Lookup) -> Lookup:
    """With all of a row's backprops at one position, so that no two positions can cancel."""
    rows, backprops = table.rows.sort(2).values, table.backprops.to(wide_type(table.backprops))
    places = torch.searchsorted(rows, table.rows.contiguous()).unsqueeze(3).expand_as(backprops)
    return Lookup(backprops.new_zeros(backprops.shape).scatter_add_(2, places, backprops), rows, table.height)


def _entries(layer: Outer) -> int:
    return layer.backprops.shape[3] * layer.activations.shape[3]


def _in_one_type(layer: Outer) -> Outer:
    dtype = torch.promote_types(layer.backprops.dtype, layer.activations.dtype)
    if layer.backprops.shape[2] == 1 and _entries(layer) <= TINY:
        dtype = torch.promote_types(dtype, torch.float32)
    return Outer(layer.backprops.to(dtype), layer.activations.to(dtype))
