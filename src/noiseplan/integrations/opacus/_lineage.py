"""Follows a batch through torch's operations, to know which records each tensor was computed from."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from noiseplan.gradients.losses import widened


class Kind(IntEnum):
    """A result is of the highest kind among its arguments, unless its operation says otherwise."""

    LOSS = 0
    """Differentiable numbers for the whole batch: sums or means of the records' losses."""
    ONE = 1
    """Part of a single record, as in a loop over the batch."""
    ROWS = 2
    """All records in their order, in the first dimension or flattened."""
    JUMBLED = 3
    """Several records, in a layout that was not followed."""
    PICKED = 4
    """The rows that a mask chose, more from some records than from others."""
    POOLED = 5
    """Computed from a statistic of the whole batch, such as its count of tokens."""


@dataclass(frozen=True)
class Lineage:
    kind: Kind
    owners: Tensor | None = None
    """Of PICKED rows: the record of each, or -1 if that was lost track of."""
    shares: Callable[[], Tensor | None] | None = None
    """Of a sum over the batch: computes what it would be for each record alone."""
    reduction: str | None = None
    """Of a LOSS that is known to be the "mean" or the "sum" over the records."""
    square: "Callable[[], tuple[Tensor, Lineage]] | None" = None
    """Of the batch's 2-norm: computes its square as a sum over the records."""


ONE, ROWS, JUMBLED, POOLED = map(Lineage, (Kind.ONE, Kind.ROWS, Kind.JUMBLED, Kind.POOLED))

_SLICING = {"select", "unbind", "narrow", "split", "chunk", "tensor_split"}
_TRANSPOSING = {"t", "T", "mT", "transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis"}
_JOINING = {"cat", "concat", "concatenate", "vstack", "repeat", "tile"}
_PICKING = {"__getitem__", "masked_select", "nonzero", "argwhere", "where"}
REARRANGING = _SLICING | _TRANSPOSING | _JOINING | _PICKING | {"stack"}


class Lineages:
    """The lineage of each live tensor that was computed from one batch of `rows` records."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self._known: dict[int, tuple[weakref.ref[Tensor], Lineage]] = {}

    def of(self, value: Any) -> Lineage | None:
        entry = self._known.get(id(value))
        return entry[1] if entry and entry[0]() is value else None

    def mark(self, tensor: Tensor, lineage: Lineage) -> None:
        self._known[id(tensor)] = weakref.ref(tensor), lineage

    def mark_batch(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor.shape[:1] == (self.rows,) and not self.of(tensor):
                self.mark(tensor, ROWS)

    def sums_by_record(self, values: Tensor, lineage: Lineage) -> Tensor | None:
        """Each record's sum of `values`, or None if they cannot be told apart by record."""
        if lineage.owners is not None and values.shape[:1] == lineage.owners.shape:
            if (lineage.owners < 0).any():
                return None
            by_row = widened(values).reshape(len(values), values.shape[1:].numel()).sum(1)
            return by_row.new_zeros(self.rows).index_add(0, lineage.owners.to(values.device), by_row)
        if self._splits_evenly(values, lineage):
            return widened(values).reshape(self.rows, -1).sum(1)
        return None

    def leads_with_records(self, values: Tensor, lineage: Lineage) -> bool:
        """Whether the first dimension runs over several records. The second may, if it is as long."""
        if (owners := lineage.owners) is not None:
            are_several = bool((owners != owners[:1]).any())
        else:
            are_several = self._splits_evenly(values, lineage)
        return are_several and self.rows > 1 and values.ndim > 1 and values.shape[1] != self.rows

    def rearranged(self, name: str, args: Any, kwargs: Any, result: Tensor, lineage: Lineage) -> Lineage:
        """The lineage after one of the REARRANGING operations, whose arguments' highest is `lineage`."""
        if name == "stack" and lineage.kind is Kind.ONE:
            return ROWS if len(result) == self.rows else lineage
        if lineage.kind not in (Kind.ROWS, Kind.JUMBLED) or not args:
            return lineage
        source = args[0][0] if isinstance(args[0], list | tuple) else args[0]
        if name in _PICKING:
            index = args[1] if len(args) > 1 else None
            first = index[0] if isinstance(index, tuple) and index else index
            if name in ("nonzero", "argwhere", "where"):
                return self._picked(source != 0) if len(args) == 1 and not kwargs.get("input") else lineage
            if isinstance(first, Tensor) and first.dtype == torch.bool and first.ndim:
                return self._picked(first.expand_as(source) if name == "masked_select" else first)
            is_row = isinstance(first, Integral | list) or (isinstance(first, Tensor) and not first.ndim)
            if is_row or (isinstance(first, slice) and first != slice(None)):
                return self._sliced(source, result, lineage)
        elif name in _SLICING:
            position = 1 if name in ("select", "unbind", "narrow") else 2
            if kwargs.get("dim", args[position] if len(args) > position else 0) in (0, -source.ndim):
                return self._sliced(source, result, lineage)
        elif name in _TRANSPOSING:
            if result.ndim and (len(result), result.stride(0)) != (len(source), source.stride(0)):
                return JUMBLED
        elif source.ndim and len(result) != len(source):  # joined or stacked along the first dimension
            return JUMBLED
        return lineage

    def _splits_evenly(self, values: Tensor, lineage: Lineage | None) -> bool:
        in_order = lineage is not None and lineage.kind is Kind.ROWS
        return in_order and (self.rows == 1 or (values.ndim > 0 and len(values) % self.rows == 0))

    def _sliced(self, source: Tensor, part: Tensor, lineage: Lineage) -> Lineage:
        if source.shape[:1] != (self.rows,):  # a stretch of flattened rows is taken for one record's
            return lineage if part.shape == source.shape else ONE
        if part.numel() * self.rows <= source.numel():
            return ONE
        return lineage if len(part) == self.rows else JUMBLED

    def _picked(self, mask: Tensor) -> Lineage:
        if self.of(mask) is JUMBLED and self.rows > 1:
            return Lineage(Kind.PICKED, torch.full((int(mask.sum()),), -1))
        if not self._splits_evenly(mask, self.of(mask) or ROWS):
            return JUMBLED
        counts = mask.reshape(self.rows, -1).sum(1)
        return ROWS if (counts == counts[0]).all() else Lineage(Kind.PICKED, torch.repeat_interleave(counts))
