"""Follows the axes along which records were padded to the longest, so that they can be cropped again."""

from dataclasses import replace
from functools import cache
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from noiseplan.gradients.operations import operands
from noiseplan.training.loop import safe
from noiseplan.training.loop.marks import Fitted, Mark, Mixed, One, Padding, Rows
from noiseplan.training.loop.safe import Call
from noiseplan.training.loop.splitting import cropped

FAULT = "depends on how far the batch's longest record pads the others"
REMEDY = "Divide by each record's own count of positions, or pad every record to one length."
_COPYING = (
    safe.RESHAPING | safe.MOVING | safe.JOINING | safe.SPLITTING | {"expand", "expand_as", "repeat", "narrow"}
)


_BY_POSITION = (
    _COPYING | safe.BLANK | {"arange", "eye", "getitem", "triu", "tril", "embedding", "linear", "outer"}
)


class Stretched:
    """The public tensors that the loop has made as long as the padded batch, such as a causal mask.

    Each must begin with what a record alone would get, so only work that goes position by position is safe.
    """

    def __init__(self) -> None:
        self._tensors = WeakIdKeyDictionary()

    def update(self, tensors: list[Tensor]) -> None:
        self._tensors.update((x, None) for x in tensors)

    def makes(self, call: Call, lengths: set[int]) -> bool:
        is_public = all(getattr(mark, "is_blank", False) for _, mark in call.marked)
        return is_public and (
            self._reads(call) or any(type(x) is int and x in lengths for x in call.operands)
        )

    def problem(self, call: Call) -> Mixed | None:
        if not self._reads(call):
            return None
        is_listed = safe.is_pointwise(call.name) or call.name in _BY_POSITION
        is_safe = not any(each.is_left for *_, each in paddings(call)) if paddings(call) else is_listed
        return None if is_safe else Mixed.by(call.name, FAULT, "Compute it inside the model's forward.")

    def _reads(self, call: Call) -> bool:
        return bool(self._tensors) and any(
            isinstance(x, Tensor) and x in self._tensors for x in call.operands
        )


def own_pieces(call: Call, result: Any, marks: Any) -> Any:
    """Where Python picks single records from a padded batch, each comes without the others' padding."""
    source, rows, _ = paddings(call)[0]
    marks = marks if isinstance(marks, list) else [marks]
    if source is not call.args[0] or not any(isinstance(mark, One) for mark in marks):
        return result

    @cache
    def pieces(missing: tuple[int, ...]) -> Any:
        return call.func(cropped(source, rows.padding, examples[missing]), *call.args[1:], **call.kwargs)

    keys = [tuple(x.missing[m.record] for x in rows.padding) if isinstance(m, One) else None for m in marks]
    examples = {key: mark.record for key, mark in zip(keys, marks, strict=True) if key}
    if isinstance(result, Tensor):
        return pieces(keys[0])
    return tuple(pieces(key)[place] if key else result[place] for place, key in enumerate(keys))


def paddings(call: Call) -> list[tuple[Tensor, Rows, Padding]]:
    pairs = [(x, mark) for x, mark in call.marked if isinstance(mark, Rows) and isinstance(x, Tensor)]
    return [(x, mark, padding) for x, mark in pairs for padding in mark.padding]


def may_read_padding(call: Call) -> bool:
    """Whether an entry of the result may depend on the entries that only pad a record."""
    if not (found := paddings(call)) or safe.is_pointwise(call.name) or call.name in _COPYING:
        return False
    source, rows, _ = found[0]
    axes = {rows.axis if padding.axis is None else padding.axis for *_, padding in found}
    if call.name in safe.ALONG and (dims := safe.dimensions(call)) is not None:
        return bool(axes & set(dims))
    if call.name == "getitem" and source is call.args[0] and safe.row_index(call):
        # A slice such as [:, 1:] or [:, :-1] shifts every record alike.
        entries = [x for x in safe.index_entries(call) if x is not None]
        return len(entries) == source.ndim and not all(_is_shift(entries[i]) for i in axes - {rows.axis})
    return call.name not in ("embedding", "linear", "one_hot")


def indexed_positions(call: Call) -> list[Any]:
    """The numbers with which an index picks along a padded axis."""
    if call.name != "getitem" or not (
        found := [x for source, _, x in paddings(call) if source is call.args[0]]
    ):
        return []
    entries = [entry for entry in safe.index_entries(call) if entry is not None]
    picked = operands(entries[x.axis] for x in found if x.axis is not None and x.axis < len(entries))
    return [x for x in picked if isinstance(x, int)]


def _is_shift(entry: Any) -> bool:
    return isinstance(entry, slice) and (entry.start or 0) >= 0 >= (entry.stop or 0) and entry.step is None


def followed(call: Call, result: Tensor, rows: Rows, by_length: dict[int, Padding]) -> Rows:
    """`rows`, with the padded axes of the call's result."""
    found: dict[int | None, Padding] = {}
    for source, mark, padding in paddings(call):
        if own := (_merged if padding.axis is None else _kept)(call, source, mark, padding, result, rows):
            found.setdefault(own.axis, own)
    if not found and result.dtype == torch.bool and result.numel() > call.marked[0][0].numel():
        # as in torch.arange(length) < lengths[:, None]
        found = {each.axis: each for each in _by_length(result, rows, by_length)}
    return replace(rows, padding=tuple(found.values())) if found else rows


def _kept(
    call: Call, source: Tensor, mark: Rows, padding: Padding, result: Tensor, rows: Rows
) -> Padding | None:
    assert padding.axis is not None
    length = source.shape[padding.axis]
    if (axis := _axis_after(call, source, padding.axis, result, rows.axis)) is not None:
        return replace(padding, axis=axis)
    if call.name not in safe.RESHAPING:
        return None
    leading = source.shape[: max(mark.axis, padding.axis) + 1]
    if rows.axis or len(rows.owners) % leading.numel():
        return replace(padding, axis=None, length=length, is_real=None)
    is_real = np.expand_dims(padding.real_places(mark.owners, length), tuple(range(2, len(leading))))
    is_real = np.broadcast_to(np.moveaxis(is_real, (0, 1), (mark.axis, padding.axis)), leading)
    return replace(
        padding, axis=None, length=length, is_real=is_real.repeat(len(rows.owners) // leading.numel())
    )


def _merged(
    call: Call, source: Tensor, mark: Rows, padding: Padding, result: Tensor, rows: Rows
) -> Padding | None:
    if len(rows.owners) == len(mark.owners):
        return padding
    axes = [i for i, size in enumerate(result.shape) if size == padding.length and i != rows.axis]
    if call.name in safe.RESHAPING:
        return replace(padding, axis=next(iter(axes), None), is_real=None)
    return None


def _axis_after(call: Call, source: Tensor, axis: int, result: Tensor, rows: int) -> int | None:
    if call.name in safe.MOVING:
        return safe.moved_axis(call, axis)
    if call.name in safe.ALONG and (dims := safe.dimensions(call)) is not None:
        if result.ndim < source.ndim:
            return None if axis in dims else axis - sum(dim < axis for dim in dims)
        return axis if result.shape[axis] == source.shape[axis] else None
    if call.name == "getitem" and source is call.args[0] and safe.row_index(call):
        entries = safe.index_entries(call)
        places = [i for i, entry in enumerate(entries) if entry is not None]
        if len(places) < source.ndim or not _is_shift(entries[places[axis]]):
            return None
        return sum(not isinstance(entry, Integral) for entry in entries[: places[axis]])
    shifted = axis + result.ndim - source.ndim
    if call.name in ("pad", "narrow", "cat") and axis != rows:
        return axis
    likely = [shifted] if safe.is_pointwise(call.name) else [axis, shifted, *range(result.ndim)]
    same = (i for i in likely if 0 <= i < result.ndim and i != rows and result.shape[i] == source.shape[axis])
    return next(same, None)


def _by_length(value: Tensor, mark: Mark | None, by_length: dict[int, Padding]) -> tuple[Padding, ...]:
    axes = (i for i, size in enumerate(value.shape) if size in by_length and i != getattr(mark, "axis", None))
    return tuple(replace(by_length[value.shape[axis]], axis=axis) for axis in axes)


def fitted(value: Any, mark: Mark | None, by_length: dict[int, Padding]) -> Mark | None:
    """For a mask or a table of positions that the loop built for the padded length."""
    if not isinstance(value, Tensor) or value.requires_grad or not isinstance(mark, Rows | None):
        return None
    padding = _by_length(value, mark, by_length)
    if mark is None:
        return Fitted(tuple(replace(each, is_left=False) for each in padding)) if padding else None
    is_mask = mark.is_blank or (value.ndim > 2 and not value.is_floating_point())
    return replace(mark, padding=padding) if is_mask and len(padding) > len(mark.padding) else None
