"""Follows the axes along which records were padded to the longest, so that they can be cropped again."""

from collections.abc import Callable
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
from noiseplan.training.loop.marks import Call, Fitted, Mark, Mixed, One, Padding, Rows, is_blank
from noiseplan.training.loop.splitting import cropped

FAULT = "depends on how far the batch's longest record pads the others"
REMEDY = "Divide by each record's own count of positions, or pad every record to one length."
_COPYING = safe.RESHAPING | safe.MOVING | {"expand", "expand_as", "stack"}
_ON_THE_LAST_AXIS = {"embedding", "linear", "one_hot"}
_BY_POSITION = _COPYING | safe.CUTTING.keys() | safe.BLANK
_BY_POSITION |= {"arange", "eye", "getitem", "triu", "tril", "embedding", "linear", "outer", "repeat"}


class Stretched:
    """The public tensors that the loop has made as long as the padded batch, such as a causal mask.

    Each must begin with what a record alone would get, so only work that goes position by position is safe.
    """

    def __init__(self) -> None:
        self._tensors = WeakIdKeyDictionary()

    def update(self, tensors: list[Tensor]) -> None:
        self._tensors.update((x, None) for x in tensors)

    def __contains__(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value in self._tensors

    def makes(self, call: Call, is_length: Callable[[Any], bool]) -> bool:
        return all(map(is_blank, call.marks)) and (self.read_by(call) or any(map(is_length, call.operands)))

    def problem(self, call: Call) -> Mixed | None:
        if not self.read_by(call):
            return None
        is_listed = safe.is_pointwise(call.name) or call.name in _BY_POSITION
        is_safe = not any(each.is_left for *_, each in paddings(call)) if paddings(call) else is_listed
        return None if is_safe else Mixed.by(call.name, FAULT, "Compute it inside the model's forward.")

    def read_by(self, call: Call) -> bool:
        return bool(self._tensors) and any(x in self for x in call.operands)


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


def real_entries(values: Tensor, rows: Rows, padding: Padding) -> Tensor:
    """Which of them are no padding, in a shape that broadcasts."""
    assert padding.axis is not None
    is_real = _real_places(padding, rows, values.shape, (rows.axis, padding.axis))
    return torch.from_numpy(is_real).to(values.device)


def _real_places(padding: Padding, rows: Rows, shape: torch.Size, axes: tuple[int, int]) -> np.ndarray:
    """To broadcast to `shape`, whose `axes` are those of the rows and of the padding."""
    is_real = padding.real_places(rows.owners, shape[axes[1]])
    return np.moveaxis(np.expand_dims(is_real, tuple(range(2, len(shape)))), (0, 1), axes)


def reshapes_in_place(call: Call) -> Mixed | None:
    """Afterwards nothing shows where the padded axis was."""
    if call.targets and call.name in safe.RESHAPING | safe.MOVING and paddings(call):
        return Mixed.by(call.name, "reshapes a padded batch in place", "Use the form that has no underscore.")
    return None


def paddings(call: Call) -> list[tuple[Tensor, Rows, Padding]]:
    """Each padded axis of each operand."""
    pairs = [(x, mark) for x, mark in call.marked if isinstance(mark, Rows) and isinstance(x, Tensor)]
    return [(x, mark, padding) for x, mark in pairs for padding in mark.padding]


def may_read_padding(call: Call) -> bool:
    """Whether an entry of the result may depend on the entries that only pad a record."""
    if not (found := paddings(call)) or safe.is_pointwise(call.name) or call.name in _COPYING:
        return False
    source, rows, _ = found[0]
    axes = {rows.axis if padding.axis is None else padding.axis for *_, padding in found}
    if call.name in safe.CUTTING:
        return safe.cut_axis(call, source.ndim) in axes
    if call.name in safe.ALONG and (dims := safe.dimensions(call)) is not None:
        return bool(axes & set(dims))
    if call.name == "getitem" and source is call.args[0] and safe.row_index(call):
        # A slice such as [:, 1:] or [:, :-1] shifts every record alike.
        entries = [x for x in safe.index_entries(call) if x is not None]
        if len(entries) < source.ndim:  # A mask has picked along several axes.
            return not all(0 <= axis - rows.axis < _mask_of(call).ndim for axis in axes)
        return not all(_is_shift(entries[i]) for i in axes - {rows.axis})
    return call.name not in _ON_THE_LAST_AXIS


def _mask_of(call: Call) -> Any:
    """In `x[mask]`, if it picks among the rows."""
    found = call.name == "getitem" and call.args[0] is call.marked[0][0] and safe.row_index(call)
    return found[0] if found and getattr(found[0], "dtype", None) == torch.bool else None


def _picked(mask: Tensor, mark: Rows, padding: Padding) -> Padding | None:
    """Where positions become rows, the mask may have picked some that only pad a record."""
    is_real = padding.is_real
    if padding.axis is not None:
        is_real = _real_places(padding, mark, mask.shape, (0, padding.axis - mark.axis))
    elif is_real is None:
        return padding
    else:
        is_real = np.expand_dims(is_real, tuple(range(1, mask.ndim)))
    is_real = np.broadcast_to(is_real, mask.shape)[mask.cpu().numpy()]
    return None if is_real.all() else replace(padding, axis=None, length=0, is_real=is_real)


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
    if may_read_padding(call) and paddings(call)[0][2].is_real is None:
        return rows  # It was run on each record, which showed its padded axes.
    found: dict[int | None, Padding] = {}
    mask = _mask_of(call)
    for source, mark, padding in (each for each in paddings(call) if each[0] is not mask):
        if mask is not None and (padding.axis is None or 0 < padding.axis - mark.axis < mask.ndim):
            own = _picked(mask, mark, padding)
        else:
            own = (_merged if padding.axis is None else _kept)(call, source, mark, padding, result, rows)
        if own:
            found.setdefault(own.axis, own)
    if not found and result.dtype == torch.bool and result.numel() > call.marked[0][0].numel():
        # as in torch.arange(length) < lengths[:, None]
        found = {each.axis: each for each in _by_length(result, rows, by_length)}
    return replace(rows, padding=tuple(found.values())) if found else rows


def _kept(
    call: Call, source: Tensor, mark: Rows, padding: Padding, result: Tensor, rows: Rows
) -> Padding | None:
    """What becomes of a padded axis that stood by itself."""
    assert padding.axis is not None
    length = source.shape[padding.axis]
    if (axis := _axis_after(call, source, padding.axis, result, rows.axis)) is not None:
        return replace(padding, axis=axis)
    if call.name not in safe.RESHAPING:
        return None
    leading = source.shape[: max(mark.axis, padding.axis) + 1]
    if rows.axis or len(rows.owners) % leading.numel():
        return replace(padding, axis=None, length=length, is_real=None)
    is_real = np.broadcast_to(_real_places(padding, mark, leading, (mark.axis, padding.axis)), leading)
    return replace(
        padding, axis=None, length=length, is_real=is_real.repeat(len(rows.owners) // leading.numel())
    )


def _merged(
    call: Call, source: Tensor, mark: Rows, padding: Padding, result: Tensor, rows: Rows
) -> Padding | None:
    """What becomes of a padded axis that had been merged with another."""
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
    # Another axis may be as long by chance, so the place comes from the operation and not from the size.
    if call.name in safe.RESHAPING:
        places = [i for i in range(result.ndim) if result.shape[:i].numel() == source.shape[:axis].numel()]
    elif call.name in ("stack", "unbind"):
        dim = safe.cut_axis(call, max(source.ndim, result.ndim))
        places = [axis] if axis < dim else [shifted] * (call.name == "stack" or axis > dim)
    else:
        places = [axis if call.name in _ON_THE_LAST_AXIS else shifted]
    same = (i for i in places if 0 <= i < result.ndim and i != rows and result.shape[i] == source.shape[axis])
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
