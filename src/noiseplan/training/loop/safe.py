"""The list of operations that are known to keep rows apart, and where each puts them.

A rule gives the result's `Rows`, or `One`, or `Mixed`. It gives None for a call that it does not cover, which
is then run record by record, as an operation that is not listed is.
"""

import math
from collections.abc import Callable
from functools import cache
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noiseplan.training.loop.marks import Call, Mark, Mixed, One, Owners, Rows
from noiseplan.training.loop.splitting import Splitter

CROSSED = "Give outputs and targets one shape, as with squeeze(1), and compare each record only with itself."

_ALSO_POINTWISE = """
    to cpu cuda type type_as float double half bfloat16 long int short byte char bool contiguous clone
    detach data deepcopy pin_memory requires_grad real imag copy fill zero normal uniform random bernoulli
    relu6 leaky_relu elu selu celu gelu silu mish softplus softsign logsigmoid log_sigmoid hardtanh
    hardswish hardsigmoid threshold dropout where masked_fill isclose isreal radd rsub rmul rdiv rtruediv
    truediv rpow floordiv floor_divide rfloordiv mod rmod invert and or xor zeros_like ones_like full_like
    empty_like rand_like randn_like randint_like tensor as_tensor asarray alias absolute divide multiply
    subtract true_divide negative clip
"""
ALSO_POINTWISE = set(_ALSO_POINTWISE.split())
RESHAPING = {
    "view",
    "reshape",
    "flatten",
    "ravel",
    "unflatten",
    "squeeze",
    "unsqueeze",
    "view_as",
    "reshape_as",
}
MOVING = {"t", "T", "mT", "transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis"}
JOINING = {"cat", "concat", "concatenate", "stack"}
SPLITTING = {"chunk", "split", "tensor_split", "split_with_sizes", "unbind"}
DIVIDING = {"div", "divide", "true_divide", "truediv"}
SCALING = DIVIDING | {"mul", "multiply", "rmul"}
BLANK = {"zeros", "ones", "full", "empty", "new", "rand", "randn", "randint", "normal", "bernoulli"}
BLANK |= {"new_zeros", "new_ones", "new_full", "new_empty"}
ADDING_UP = {"sum", "nansum", "mean", "nanmean", "count_nonzero"}
NORMS = {"norm", "linalg_norm", "linalg_vector_norm"}
_ALONG = (
    "amax amin max min argmax argmin all any prod logsumexp median softmax log_softmax cumsum cumprod sort"
)
ALONG = dict.fromkeys([*_ALONG.split(), "argsort", "flip", *ADDING_UP], 1)
ALONG |= dict.fromkeys([*NORMS, "topk"], 2)
"""Operations along some dimensions of one tensor, with the place of `dim` among their arguments."""
CUTTING = dict.fromkeys(SPLITTING, 2) | dict.fromkeys([*JOINING, "unbind", "narrow"], 1)
"""The same, for those that cut or join tensors along one dimension."""

Rule = Callable[[Call, Any, Splitter], Any]
"""From a call whose marked operands all have rows, and its result, to the result's mark."""


@cache
def is_pointwise(name: str) -> bool:
    """By torch's own tag. `max` and `min` have it only as functions of two tensors."""
    packet = getattr(torch.ops.aten, name, None) if name and name not in ALONG else None
    overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else []
    return name in ALSO_POINTWISE or any(torch.Tag.pointwise in getattr(packet, x).tags for x in overloads)


def dimensions(call: Call) -> list[int] | None:
    """Those along which an operation in `ALONG` runs, if it is given just one marked tensor."""
    source = call.marked[0][0]
    dims = call.argument(ALONG[call.name], "dim", "dims", "axis")
    if isinstance(dims, Tensor) or len(call.marked) > 1 or not call.args or call.args[0] is not source:
        return None
    if dims in (None, (), []):
        if "softmax" in call.name:
            return None
        dims = -1 if call.name in ("sort", "argsort", "topk") else range(source.ndim)
    dims = call.args[1:] if call.name == "flip" and len(call.args) > 2 else dims
    return [dim % source.ndim for dim in ([dims] if isinstance(dims, Integral) else dims)]


def cut_axis(call: Call, ndim: int) -> int:
    """Of an operation in `CUTTING`."""
    return call.argument(CUTTING[call.name], "dim", "axis", default=0) % ndim


def crosses_rows(call: Call) -> bool | None:
    return None if (dims := dimensions(call)) is None else call.marked[0][1].axis in dims


def rule_for(call: Call) -> Rule | None:
    if is_pointwise(call.name):
        return None if call.name == "where" and len(call.args) + len(call.kwargs) == 1 else _pointwise
    if call.name in JOINING:
        return _joined
    if not call.args or call.args[0] is not call.marked[0][0]:
        return None
    if call.name == "getitem":
        return _indexed if row_index(call) is not None else None
    if len(call.marked) > 1:
        return None
    if call.name in ALONG:
        return None if crosses_rows(call) is None else _along
    return _RULES.get(call.name)


def _pointwise(call: Call, result: Tensor, splitter: Splitter) -> Mark:
    """After broadcasting, each other operand must have the same rows, or be the same for all of them."""
    source, rows = call.leader
    from_end = source.ndim - rows.axis if hasattr(source, "ndim") else result.ndim
    if result.ndim < from_end or result.shape[-from_end] != len(rows.owners):
        return Mixed.by(call.name)
    for operand in call.operands:
        if not isinstance(operand, Tensor | np.ndarray) or operand is source:
            continue
        other = call.mark_of(operand)
        if other and operand.ndim - other.axis == from_end and np.array_equal(other.owners, rows.owners):
            continue
        if other and not other.is_blank:
            if operand.ndim - other.axis != from_end:
                return Mixed.by(call.name, "pairs every record with every other", CROSSED)
            return Mixed.by(call.name)
        if operand.ndim >= from_end and not is_level(operand, operand.ndim - from_end):
            return Mixed.by(call.name)  # Which of its rows a record meets would depend on the others.
    return Rows(result.ndim - from_end, rows.owners)


def is_level(values: Any, axis: int) -> bool:
    """Whether all slices along the axis are the same."""
    values = torch.as_tensor(values)
    return (
        values.shape[axis] < 2 or not values.stride(axis) or bool((values == values.narrow(axis, 0, 1)).all())
    )


def _along(call: Call, result: Any, splitter: Splitter) -> Mark:
    source, rows = call.marked[0]
    if crosses_rows(call):
        return Mixed.by(call.name)
    if (result if isinstance(result, Tensor) else result[0]).ndim == source.ndim:
        return Rows(rows.axis, rows.owners)
    return Rows(rows.axis - sum(dim < rows.axis for dim in dimensions(call) or ()), rows.owners)


def _reshaped(call: Call, result: Tensor, splitter: Splitter) -> Mark | None:
    """Finds the axis of the result whose every slice lies within one record's entries."""
    source, rows = call.marked[0]
    if result.dtype != source.dtype:
        return None
    if not result.numel() or len(rows.owners) == 1:
        sizes = [axis for axis, size in enumerate(result.shape) if size == len(rows.owners)]
        if len(rows.owners) == 1 and call.name not in ("squeeze", "unsqueeze") and result.ndim:
            return Rows(0, rows.owners.repeat(len(result)))
        return Rows(sizes[0], rows.owners) if sizes else Mixed.by(call.name)
    outer, inner = source.shape[: rows.axis].numel(), source.shape[rows.axis + 1 :].numel()
    for axis, size in enumerate(result.shape):
        before, after = result.shape[:axis].numel(), result.shape[axis + 1 :].numel()
        if (before, after) == (outer, inner):
            return Rows(axis, rows.owners)
        step = math.gcd(inner, after)
        if size > 1 and not outer % before:
            table = np.tile(rows.owners, outer // before).repeat(inner // step).reshape(size, -1)
            if (table == table[:, :1]).all():
                return Rows(axis, table[:, 0])
    return Mixed.by(call.name)


def moved_axis(call: Call, axis: int) -> int:
    tracer = torch.empty([1 + (i == axis) for i in range(call.args[0].ndim)], device="meta")
    return call.func(tracer, *call.args[1:], **call.kwargs).shape.index(2)


def _moved(call: Call, result: Tensor, splitter: Splitter) -> Mark:
    rows = call.marked[0][1]
    return Rows(moved_axis(call, rows.axis), rows.owners)


def _repeated(call: Call, result: Tensor, splitter: Splitter) -> Mark:
    source, rows = call.marked[0]
    axis = rows.axis + result.ndim - source.ndim
    return Rows(axis, np.tile(rows.owners, result.shape[axis] // max(1, len(rows.owners))))


def _joined(call: Call, result: Tensor, splitter: Splitter) -> Mark:
    parts, dim = call.argument(0, "tensors"), cut_axis(call, result.ndim)
    marks, first = list(map(call.mark_of, parts)), call.leader[1]
    if call.name != "stack" and dim == first.axis:
        if not all(mark and mark.axis == dim for mark in marks):
            return Mixed.by(call.name)
        return Rows(dim, np.concatenate([mark.owners for mark in marks]))
    for part, mark in zip(parts, marks, strict=True):
        is_aligned = mark and mark.axis == first.axis and np.array_equal(mark.owners, first.owners)
        if not is_aligned and ((mark and not mark.is_blank) or not is_level(part, first.axis)):
            return Mixed.by(call.name)
    return Rows(first.axis + (call.name == "stack" and dim <= first.axis), first.owners)


def _split(call: Call, results: Any, splitter: Splitter) -> list[Mark]:
    source, rows = call.marked[0]
    dim = cut_axis(call, source.ndim)
    if dim != rows.axis:
        return [Rows(rows.axis - (call.name == "unbind" and dim < rows.axis), rows.owners)] * len(results)
    # The same cut of the owners shows whose each piece is.
    sizes = {key: value for key, value in call.kwargs.items() if key not in ("dim", "axis")}
    pieces = call.func(torch.from_numpy(rows.owners), *call.args[1 : CUTTING[call.name]], **sizes)
    return [_some(call, piece.numpy(), rows.axis, splitter) for piece in pieces]


def _some(call: Call, owners: Owners, axis: int, splitter: Splitter) -> Mark:
    """Slices chosen by their places. Unless they are one record's or cover all alike, places matter."""
    if owners.size and (owners == owners.flat[0]).all():
        return One(int(owners.flat[0]))
    return Rows(axis, owners) if splitter.is_regular(Rows(axis, owners)) else Mixed.by(call.name)


def index_entries(call: Call) -> list[Any]:
    """Of `x[index]`, with a slice for each axis that the index leaves out."""
    source, index = call.args[:2]
    entries = list(index) if type(index) is tuple else [index]
    place = next((i for i, entry in enumerate(entries) if entry is ...), len(entries))
    entries[place : place + 1] = [slice(None)] * (source.ndim - sum(map(_axes_of, entries)))
    return entries


def row_index(call: Call) -> tuple[Any, int] | None:
    """The entry of an index that picks among the rows, and their axis in the result.

    None if the result also depends on an index tensor for another axis.
    """
    rows, axis, kept, found = call.marked[0][1], 0, 0, None
    for entry in index_entries(call):
        if axis == rows.axis and entry is not None:
            found = entry, kept
        elif not isinstance(entry, slice | Integral | None) or isinstance(entry, bool):
            return None
        axis, kept = axis + _axes_of(entry), kept + (not isinstance(entry, Integral))
    return found


def _axes_of(entry: Any) -> int:
    if isinstance(entry, Tensor) and entry.dtype == torch.bool:
        return entry.ndim
    return int(entry is not None and entry is not ...)


def _indexed(call: Call, result: Tensor, splitter: Splitter) -> Mark:
    """Rows may be picked by their own records' mask, or by their places."""
    (entry, axis), rows = row_index(call) or (None, 0), call.marked[0][1]
    picker = call.mark_of(entry)
    if len(call.marked) > 1 + bool(picker):
        return Mixed.by(call.name)
    if isinstance(entry, slice):
        if entry == slice(None):
            return Rows(axis, rows.owners)
        return _some(call, rows.owners[entry], axis, splitter)
    places = torch.as_tensor(entry).cpu()
    if places.dtype == torch.bool and (picker or places.ndim != 1):
        if not (picker and picker.axis == 0 and np.array_equal(picker.owners, rows.owners)):
            return Mixed.by(call.name)
        return Rows(axis, rows.owners.repeat(places.unsqueeze(-1).flatten(1).sum(1).numpy()))
    if picker or places.ndim > 1:
        return Mixed.by(call.name)
    is_ordered = places.dtype == torch.bool or places.numel() < 2 or (places.diff() >= 0).all()
    if not (is_ordered or is_permutation(places, rows, splitter)):
        return Mixed.by(call.name)
    return _some(call, rows.owners[places.numpy()], axis, splitter)


def is_permutation(places: Any, rows: Rows, splitter: Splitter) -> bool:
    """Whatever chose it, each row stays its record's. A unit's rows would change their order, though."""
    if not isinstance(places, Tensor) or places.shape != rows.owners.shape or places.dtype != torch.int64:
        return False
    is_whole = torch.equal(places.sort().values, torch.arange(len(places), device=places.device))
    return is_whole and splitter.counts(rows).max() == 1


def _layer(call: Call, result: Tensor, splitter: Splitter) -> Mark | None:
    """A frozen layer, which works on its input's last dimensions, or adds one."""
    source, rows = call.marked[0]
    trailing = len(call.argument(1, "normalized_shape")) if call.name == "layer_norm" else _LAYERS[call.name]
    return Rows(rows.axis, rows.owners) if rows.axis < source.ndim - trailing else None


_LAYERS = {
    "embedding": 0,
    "linear": 1,
    "layer_norm": 1,
    "conv1d": 2,
    "conv2d": 3,
    "max_pool2d": 2,
    "avg_pool2d": 2,
}
_RULES: dict[str, Rule] = {
    **dict.fromkeys(RESHAPING, _reshaped),
    **dict.fromkeys(MOVING, _moved),
    **dict.fromkeys(_LAYERS, _layer),
    **dict.fromkeys(SPLITTING, _split),
    **dict.fromkeys(["expand", "expand_as", "broadcast_to", "repeat", "tile"], _repeated),
}
