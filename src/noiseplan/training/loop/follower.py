"""Runs the loop's operations on one batch, and works out whose each result is.

An operation keeps the records apart if `safe.py` lists it. Any other is run on each record alone, and that
result is used if it is what the whole batch gives. Whatever is left is `Mixed`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noiseplan.gradients import operations
from noiseplan.gradients.isolation.state import kept
from noiseplan.gradients.losses import own_mean
from noiseplan.training.loop import exits, padding, safe, totals, unlisted
from noiseplan.training.loop.batch import OVERWRITING, Batch
from noiseplan.training.loop.marks import (
    Call,
    Mark,
    Mixed,
    One,
    Own,
    Rows,
    Terms,
    Total,
    is_blank,
    is_neutral,
    is_public,
)
from noiseplan.training.loop.numbers import CONSTRUCTORS

_SIZES = {"shape", "size", "len", "numel", "nelement", "stride", "nbytes"}
_FACTS = _SIZES | {"dim", "ndim", "ndimension", "element_size", "itemsize", "get_device", "_version", "hash"}
_FACTS |= {"storage_offset", "output_nr", "dense_dim", "sparse_dim", "dlpack_device"}
_FACTS |= {"grad", "grad_fn", "_base", "retain_grad", "record_stream", "share_memory"}
"""They read no values, and make no new tensor."""


def run(batch: Batch, call: Call) -> Any:
    """Runs the call, and marks the tensors that it returns or writes into."""
    if call.name in _FACTS or (call.name.startswith("is_") and call.name not in exits.LEAVING):
        if call.name in _SIZES and call.marked:
            exits.size_read(batch, call)
        return call()
    if call.name == "register_hook" and call.reads_records:
        hook = partial(exits.look, batch, call.argument(1, "hook"), Mixed.by(call.name))
        return call.func(call.args[0], hook)
    if batch.records == 1 and call.name not in exits.LEAVING | {"detach", "data"}:
        call = exits.with_own_shares(batch, call)
    targets, stretched = call.targets, batch.stretched
    is_stretched = stretched.makes(call, batch.numbers.is_length)
    suspicion = batch.numbers.suspect(call) or _sized(batch, call) or stretched.problem(call)
    suspicion = suspicion or padding.reshapes_in_place(call)
    for target in targets if suspicion or call.reads_records else ():
        if held := batch.state.tensors.get(operations.memory_of(target)):
            raise kept(held[0])
    before = batch.marks.of(targets[0]) if targets else None

    if suspicion:
        result, mark = call(), suspicion
    elif padding.may_read_padding(call):
        result, mark = unlisted.unpadded(batch, call, _marked)
    else:
        result, mark = _marked(batch, call)

    if not targets and padding.paddings(call):
        result = padding.own_pieces(call, result, mark)
    outputs = targets or operations.tensors(result)
    if is_stretched:
        stretched.update(outputs)
    if not outputs and call.reads_records:
        exits.left_torch(batch, call, result)
    for output, own in zip(outputs, mark if isinstance(mark, list) else [mark] * len(outputs), strict=False):
        own = suspicion or _settled(batch, call, output, own)
        if isinstance(own, Mixed) and not targets and output.numel() == 1 and not suspicion:
            own = replace(own, shares=_answers(batch, call))
        if targets:
            _written(batch, call, output, before, own)
        elif not any(output is x for x in call.operands):  # A cast may return its operand.
            batch.marks.set(output, own)
    return result


def _marked(batch: Batch, call: Call) -> tuple[Any, Any]:
    """The result, and its mark or one for each of its tensors."""
    if not call.marked or call.name in exits.LEAVING:
        return _public(batch, call)
    if reordered := _reordered(batch, call):
        return call(), reordered
    if call.name not in ("add", "radd") or not all(isinstance(m, One | Terms) for m in call.marks):
        call.marked = [(x, batch.completed(mark)) for x, mark in call.marked]
    marks = call.marks
    if mixed := next((mark for mark in marks if isinstance(mark, Mixed)), None):
        return call(), mixed
    if any(isinstance(mark, Own) for mark in marks):
        return call.mixed("takes a field that collate_fn computed from the whole batch")
    if not all(isinstance(mark, Total) for mark in marks) or all(map(is_neutral, marks)):
        _note_division(batch, call)
    if all(isinstance(mark, Total) for mark in marks):
        return totals.of_totals(batch, call)
    if any(isinstance(mark, One | Terms) for mark in marks):
        return _of_single_records(batch, call)
    if not all(isinstance(mark, Rows) or is_neutral(mark) for mark in marks):
        return call.mixed("combines the records with a statistic of their whole batch")
    if found := totals.reduced(batch, call):
        return found
    if all(isinstance(mark, Rows) for mark in marks) and (rule := safe.rule_for(call)):
        result = call()
        shown = next(iter(call.targets), result)
        shown = shown[0] if isinstance(shown, tuple) and safe.is_pointwise(call.name) else shown
        if not isinstance(shown, Tensor | tuple | list):
            return result, None
        if mark := rule(call, shown, batch.splitter):
            return result, mark
    return unlisted.run(batch, call)


def _public(batch: Batch, call: Call) -> tuple[Any, Mark | None]:
    """A new tensor with a row for each of the batch's is blank, so that each record can have its own row."""
    result = call()
    if call.name in safe.BLANK and isinstance(result, Tensor) and batch.numbers.rows > 1:
        axis = batch.numbers.row_axis(result.shape)
        tensors = operations.tensors(call.operands)
        if axis is not None and all(x.shape == result.shape and safe.is_level(x, axis) for x in tensors):
            _note_division(batch, call)
            return result, batch.blank(axis)
    return result, None


def _of_single_records(batch: Batch, call: Call) -> tuple[Any, Any]:
    """For what a Python loop over the records computes, or any loop over a batch of one."""
    others = [mark for mark in call.marks if not is_public(mark) and not is_neutral(mark)]
    if not all(isinstance(mark, One) and mark == others[0] for mark in others):
        return totals.of_several(batch, call)
    if batch.records > 1 and not all(_is_whole(batch, x, call, others[0]) for x in call.targets):
        return call.mixed("writes one record into a tensor that is not its own")
    call.marked = [(x, mark) for x, mark in call.marked if not isinstance(mark, Rows)]
    if all(isinstance(mark, One) for mark in call.marks):
        own = own_mean(call.func, call.args, call.kwargs)
        return call() if own is None else own, others[0]
    if not (found := batch.outputs_by_record(call)):
        return call.mixed()
    return unlisted.delivered(call, call(), [pieces[0][1][0] for pieces in found]), others[0]


def _is_whole(batch: Batch, target: Tensor, call: Call, one: Mark) -> bool:
    """Whether all of the target becomes that record's, as a running total does."""
    mark = batch.marks.of(target)
    return mark == one or (mark is None and target._base is None and safe.is_pointwise(call.name))


def _reordered(batch: Batch, call: Call) -> Mark | None:
    """For `x[order]`, with an order that was computed from the batch."""
    if call.name != "getitem" or not isinstance(rows := call.mark_of(call.args[0]), Rows) or rows.axis:
        return None
    if rows.is_blank or not safe.is_permutation(call.args[1], rows, batch.splitter):
        return None
    return Rows(0, rows.owners[call.args[1].cpu().numpy()])


def _sized(batch: Batch, call: Call) -> Mixed | None:
    """The batch's size may scale a sum or the rows, which is dealt with elsewhere, and nothing else."""
    if not safe.is_pointwise(call.name) or (call.name in safe.SCALING and call.marked):
        return None
    kind = "multiple" if call.name in CONSTRUCTORS else "rows"
    numbers = batch.numbers
    if batch.records > 1 and any(numbers.is_size(x, [numbers.rows], kind) for x in call.operands):
        return Mixed.by(call.name, "computes with what may be the batch's size")
    return None


def _note_division(batch: Batch, call: Call) -> None:
    """Whether rows may be scaled by the batch's size depends on the loss, so `backward.py` decides it."""
    if call.name not in safe.SCALING | {"full", "new_full"} or batch.records == 1:
        return
    for number in call.operands:
        is_scale = call.name in safe.SCALING or isinstance(number, float)
        if is_scale and batch.numbers.is_size(number, [batch.numbers.rows]) and not batch.early_division:
            mixed = Mixed.by(call.name, "scales the records by what may be the batch's size")
            batch.early_division = mixed, any(getattr(x, "requires_grad", False) for x, _ in call.marked)


def _settled(batch: Batch, call: Call, output: Tensor, mark: Mark | None) -> Mark | None:
    """Adds what follows from all the operands: the padding, and being blank."""
    if not call.marked:
        return mark
    if all(map(is_blank, call.marks)):
        return replace(mark, is_blank=True) if isinstance(mark, Rows) else None
    if call.name not in ("to", "detach") and any(getattr(each, "padding", ()) for each in call.marks):
        batch.has_used_padding = True
    if not isinstance(mark, Rows) or not batch.padded_lengths:
        return mark
    numbers = (x for x in call.operands if isinstance(x, int | float))
    if call.name in safe.DIVIDING and any(map(batch.is_padded_length, numbers)):
        return Mixed.by(call.name, padding.FAULT, padding.REMEDY)
    return padding.followed(call, output, mark, batch.padded_lengths if batch.stretched.read_by(call) else {})


def _written(batch: Batch, call: Call, target: Tensor, before: Mark | None, after: Mark | None) -> None:
    """A write that changes whose a tensor is also changes its views, which are not followed."""
    is_same = before is after or (isinstance(before, One) and before == after)
    if isinstance(before, Rows) and isinstance(after, Rows) and (after.is_blank or not before.is_blank):
        is_same = before.axis == after.axis and np.array_equal(before.owners, after.owners)
    if isinstance(before, Rows) and is_public(after) and call.name in OVERWRITING:
        return
    if not is_same and not is_public(after) and call.name not in safe.RESHAPING | safe.MOVING:
        mixed = Mixed.by(call.name, "writes into a tensor that has views")
        batch.marks.spoil(target, after if isinstance(after, Mixed) else mixed)
    if after is not None or call.name not in OVERWRITING:
        batch.marks.set(target, after)


def _answers(batch: Batch, call: Call) -> Callable[[], Tensor | None] | None:
    """What each record alone would get, in case Python branches on the result."""
    if not all(isinstance(mark, Rows | Total) or getattr(mark, "shares", None) for mark in call.marks):
        return None

    def answers() -> Tensor | None:
        with torch.no_grad():
            pieces = batch.by_record(call)
        if not pieces or any(x[0].numel() != 1 for _, x in pieces):
            return None
        return batch.splitter.stacked(pieces)

    return answers
