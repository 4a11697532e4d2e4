"""Runs an operation on each record alone, where no list says that it keeps them apart.

The loop gets the records' own results, and never the whole batch's. That one only shows where the rows go,
and whether the operation means the same for one record.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noiseplan.gradients import operations
from noiseplan.gradients.losses import widened
from noiseplan.training.loop import padding
from noiseplan.training.loop.batch import Batch
from noiseplan.training.loop.marks import Call, Mark, Mixed, Rows, Total, is_blank
from noiseplan.training.loop.splitting import Pieces


def run(batch: Batch, call: Call) -> tuple[Any, Any]:
    """The result, and a mark for each of its tensors. It is `Mixed` unless the whole batch gives the same."""
    local, certain = _with_local_rows(call), [(x, mark) for x, mark in call.marked if not is_blank(mark)]
    found = batch.outputs_by_record(local)
    if not found and 0 < len(certain) < len(call.marked):  # A blank's size may be the batch's by chance.
        found = batch.outputs_by_record(replace(local, marked=certain))
    if not found:
        return call.mixed()
    before = _random_state(call)
    with torch.no_grad():
        if call.targets and "out" not in call.kwargs:
            call.func(result := call.args[0].clone(), *call.args[1:], **call.kwargs)
        else:
            result = call()
    wholes = operations.tensors(result)
    if len(found) != len(wholes):
        return call.mixed()
    has_drawn = operations.draws(call.name) or not torch.equal(before, _random_state(call))
    source = call.leader[1]
    joined = [
        _like(batch, whole, pieces, source, has_drawn) for whole, pieces in zip(wholes, found, strict=True)
    ]
    if not all(joined):
        return call.mixed()
    values, marks = zip(*joined, strict=True)
    return delivered(call, result, list(values)), list(marks)


def unpadded(batch: Batch, call: Call, run: Callable[[Batch, Call], tuple[Any, Any]]) -> tuple[Any, Any]:
    """`run(batch, call)`, for a call that may read the padding. It runs again on each record without any."""
    local, targets = _with_local_rows(call), call.targets
    found = batch.outputs_by_record(local, unpadded=True) if targets else None
    source, (_, _, first) = call.marked[0][1], padding.paddings(call)[0]
    result, marks = run(batch, call)
    if not isinstance(marks, Rows | list):
        return result, marks
    wholes = targets or operations.tensors(result)
    marks = marks if isinstance(marks, list) else [marks] * len(wholes)
    owners = (getattr(mark, "owners", ()) for mark in marks)
    if first.is_real is not None and all(np.array_equal(each, source.owners) for each in owners):
        return result, marks  # Positions are rows here, and each was computed by itself.
    found, values = (found if targets else batch.outputs_by_record(local, unpadded=True)) or [], []
    for place, (whole, pieces, mark) in enumerate(zip(wholes, found, marks, strict=False)):
        if not isinstance(mark, Rows) or any(x.ndim != whole.ndim + 1 for _, x in pieces):
            break
        value, own = batch.splitter.joined(pieces, mark.axis, mark, first.is_left)
        if value.shape != whole.shape:
            break
        for each in own.padding if targets else ():  # Logs may look for what the padding was set to.
            value = value.where(padding.real_entries(whole, own, each), whole.detach())
        values.append(value)
        marks[place] = replace(mark, padding=own.padding)
    if len(values) < len(wholes):
        return result, Mixed.by(call.name, padding.FAULT, padding.REMEDY)
    return delivered(call, result, values), marks


def _like(
    batch: Batch, whole: Tensor, pieces: Pieces, source: Rows, has_drawn: bool
) -> tuple[Tensor, Mark] | None:
    """The records' own results as one tensor, if that is the whole batch's result."""
    if any(x.ndim != whole.ndim + 1 for _, x in pieces):
        return None
    axes = [i for i, size in enumerate(whole.shape) if any(x.shape[i + 1] != size for _, x in pieces)]
    if len(axes) == 1 or (not axes and len(source.owners) == len(pieces) == 1 and whole.ndim):
        for is_tiled in (False, True):
            value, rows = batch.splitter.joined(pieces, next(iter(axes), 0), source, is_tiled=is_tiled)
            if value.shape == whole.shape and (has_drawn or _is_close(value, whole)):
                return value, rows
    elif not axes and not has_drawn:
        shares = batch.splitter.stacked(pieces)
        if shares.is_floating_point() and _is_close(total := shares.sum(0), whole):
            return total, Total(lambda: shares, "sum")
    return None


def delivered(call: Call, result: Any, values: list[Tensor]) -> Any:
    """`result` with `values` as its tensors."""
    if targets := call.targets:
        for target, value in zip(targets, values, strict=False):
            target.copy_(value)
        return None if call.name == "setitem" else targets[0]
    if isinstance(result, Tensor):
        return values[0]
    waiting = iter(values)
    entries = [next(waiting) if isinstance(x, Tensor) else x for x in result]
    return getattr(type(result), "_make", type(result))(entries)


def _with_local_rows(call: Call) -> Call:
    """In `x[torch.arange(len(x)), y]`, each record counts its own rows."""
    if call.name not in ("getitem", "setitem") or type(index := call.args[1]) is not tuple:
        return call
    if getattr(call.mark_of(call.args[0]), "axis", None) != 0:
        return call
    if not isinstance(index[0], Tensor | range | list) or call.mark_of(index[0]):
        return call
    counter = torch.as_tensor(index[0])
    if counter.flatten().tolist() != list(range(len(call.args[0]))) or len(counter) != counter.numel():
        return call

    def local(values: Tensor, others: tuple[Any, ...], *rest: Any) -> Any:
        return call.func(values, (counter[: len(values)], *others), *rest)

    return replace(call, func=local, args=(call.args[0], index[1:], *call.args[2:]))


def _random_state(call: Call) -> Tensor:
    device = next((x.device for x in call.operands if isinstance(x, Tensor)), torch.device("cpu"))
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def _is_close(own: Tensor, whole: Tensor) -> bool:
    """Kernels round differently for different shapes. Either way, the records' own result is safe."""
    if not (whole.is_floating_point() or whole.is_complex()):
        return torch.equal(own, whole)
    one, other = (widened(x.detach()).nan_to_num(0, 0, 0) for x in (own, whole))
    slack = max(torch.finfo(x.dtype).eps for x in (own, whole)) ** 0.5 * 2
    return bool((one - other).norm() <= slack * other.norm() + 1e-6)
