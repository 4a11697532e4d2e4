"""Upper bounds on each record's norm, which allow for rounding. docs/certificate.md derives them.

A gradient that is written out is measured as it stands, and the same numbers are then summed. One that stays
as factors is a sum of terms, one for each position, and these can cancel. So its norm gets two allowances,
both in proportion to the terms: for the rounding of the norm, and for that of the weighted factor.

A bound depends on its record's own values and shapes, and never on the size of the batch.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from noiseplan.gradients.factors import Dense, Gradients, Lookup, Outer, Tied
from noiseplan.gradients.products import wide_product, wide_type

NORM_BLOCK = 2**8
"""torch adds a row's squares one after another, which loses digits over more entries than this."""
SECOND_ORDER = 1.02
"""The allowances are themselves computed from rounded values."""


class Bound(NamedTuple):
    """With an entry for each record."""

    square: Tensor
    """At least the squared norm of the gradient."""
    drift: Tensor | None = None
    """At least the squared norm of what rounding adds when a factor is weighted, over the squared weight."""


def bounds_of(parts: Sequence[Gradients]) -> list[Bound]:
    """Each table must be `merged`. Layers of one shape share their small operations."""
    found: dict[int, Bound] = {}
    alike: dict[object, list[tuple[int, Outer]]] = defaultdict(list)
    for place, part in enumerate(parts):
        if isinstance(part, Dense | Lookup):
            found[place] = Bound(row_bounds(part.values if isinstance(part, Dense) else _flat(part))[0])
        else:
            layer = part.head if isinstance(part, Tied) else part
            alike[tuple((x.shape, x.dtype, x.device) for x in by_width(layer))].append((place, layer))
    for pairs in alike.values():
        places, layers = zip(*pairs, strict=True)
        found |= zip(places, _layer_bounds(layers, [parts[place] for place in places]), strict=True)
    return [found[place] for place in range(len(parts))]


def by_width(layer: Outer) -> tuple[Tensor, Tensor]:
    """The narrower factor, which takes the records' weights, and then the other."""
    first, second = layer.backprops, layer.activations
    return (first, second) if first.shape[3] < second.shape[3] else (second, first)


def row_bounds(rows: Tensor) -> Tensor:
    """Squared norms along the last axis. The floor keeps a factor that underflows from hiding a huge one."""
    dtype, width = wide_type(rows), rows.shape[-1]
    if width <= NORM_BLOCK:
        return torch.linalg.vector_norm(rows, dim=-1, dtype=dtype).square_().add_(_floor(dtype))
    blocks, rest = rows.tensor_split([width - width % NORM_BLOCK], -1)
    norms = torch.linalg.vector_norm(blocks.unflatten(-1, (-1, NORM_BLOCK)), dim=-1, dtype=dtype)
    squares = norms.square_().sum(-1)
    return squares.add_(row_bounds(rest) if rest.shape[-1] else _floor(dtype))


def _floor(dtype: torch.dtype) -> float:
    """Beside a square this large, what underflow drops is no more than rounding."""
    return torch.finfo(dtype).tiny / torch.finfo(dtype).eps


def _flat(table: Lookup) -> Tensor:
    return table.backprops.flatten(2)


def _layer_bounds(layers: Sequence[Outer], wholes: Sequence[Gradients]) -> list[Bound]:
    narrow, wide = by_width(layers[0])
    positions, dtype = narrow.shape[2], wide_type(narrow)
    sums, narrows, wides, reaches = torch.stack([_position_sums(layer) for layer in layers], 1)
    terms = ((narrows + _floor(dtype)).sqrt_() * (wides + _floor(dtype)).sqrt_()).sum(2).square_()
    # At least the sum over pairs of positions of |narrow_s| |narrow_t| |<wide_s, wide_t>|, by AM-GM.
    reach = ((narrows + _floor(dtype)) * reaches).sum(2).minimum(terms)
    # A GPU's units for bfloat16 truncate their sums, where others round to the nearest.
    unit = SECOND_ORDER * torch.finfo(dtype).eps / (2 if narrow.dtype == dtype else 1)
    hidden = terms * (unit * _depth(wide))
    reach += hidden
    squares = (
        sums.sum(2).clamp_(min=0).add_(hidden).add_(reach, alpha=unit * (_depth(narrow) + 2 * positions))
    )
    drifts = reach * (SECOND_ORDER * (torch.finfo(narrow.dtype).eps / 2) ** 2)
    bounds = []
    for whole, square, term, drift in zip(wholes, squares, terms, drifts, strict=True):
        if isinstance(whole, Tied):
            bounds.append(Bound(_with_table(whole, square, term), drift))
        else:  # A single term cannot cancel, so its rounding is not magnified.
            bounds.append(Bound(term if positions == 1 else square, drift))
    return bounds


def _position_sums(layer: Outer) -> Tensor:
    """For each position: its term's inner product with the gradient, its two factors' squared norms, and the
    sum of the wider factor's absolute inner products. The shape is (4, records, positions)."""
    narrow, wide = (factor[0] for factor in by_width(layer))
    if narrow.shape[1] == 1:
        narrows, wides = row_bounds(narrow), row_bounds(wide)
        return torch.stack([narrows * wides, narrows, wides, wides])
    narrow, wide = _gram(narrow), _gram(wide)
    diagonals = (gram.diagonal(dim1=1, dim2=2) for gram in (narrow, wide))
    return torch.stack([(narrow * wide).sum(2), *diagonals, torch.linalg.vector_norm(wide, 1, 2)])


def _block(factor: Tensor) -> int:
    """Columns in one product. Fewer give a tighter bound, and cost more where products are fast."""
    if factor.itemsize > 2:
        return 512
    return 4096 if factor.shape[-1] <= 4096 else 1024


def _depth(factor: Tensor) -> int:
    """The most additions that a product passes through in `_gram`, in whatever order a kernel adds."""
    width, block = factor.shape[-1], _block(factor)
    return min(width, block) + width // block


def _gram(factor: Tensor) -> Tensor:
    return reduce(Tensor.add_, (wide_product(x, x.mT) for x in factor.split(_block(factor), -1)))


def _with_table(tied: Tied, head_square: Tensor, head_terms: Tensor) -> Tensor:
    """Adds the table's square, and twice its inner product with the head's gradient."""
    backprops, inputs, table = tied.head.backprops[0], tied.head.activations[0], tied.table.backprops[0]
    at_rows = backprops.gather(2, tied.table.rows[0].unsqueeze(1).expand(-1, inputs.shape[1], -1))
    crossed = (wide_product(at_rows.mT, inputs) * table).sum(2).sum(1)
    own = row_bounds(table).sum(1)
    rounding = SECOND_ORDER * torch.finfo(own.dtype).eps * (inputs.shape[1] + sum(table.shape[1:]) + 4)
    allowance = rounding * (own + 2 * own.sqrt() * head_terms.sqrt())
    return (head_square + own + 2 * crossed + allowance).clamp(min=0)
