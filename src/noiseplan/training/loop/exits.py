"""Where a batch leaves the operations that can be followed: for Python, a kernel or another process."""

import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noiseplan.errors import NoiseplanError
from noiseplan.gradients import operations
from noiseplan.gradients.trees import tensors_in
from noiseplan.training.loop.batch import Batch
from noiseplan.training.loop.marks import Call, Mark, Mixed, One, Rows, Total, is_neutral
from noiseplan.training.loop.numbers import STAY_IN_TORCH, exit_at

LEAVING = operations.LEAVING | {"repr", "format"}
BRANCH = "Choose for each record with torch.where, or branch after backward()."


def size_read(batch: Batch, call: Call) -> None:
    """Notes which sizes Python now holds: the batch's, a padded length, or a count of picked rows."""
    (value, mark), lengths = call.marked[0], set[int]()
    axes = range(value.ndim)
    if call.name == "len" or (axis := call.argument(1, "dim")) is not None:
        axes = axes[:1] if call.name == "len" else axes[axis:][:1]
    private = {getattr(mark, "axis", 0)}
    for each in getattr(mark, "padding", ()):
        private.add(each.axis)
        if each.axis in axes:
            lengths.add(value.shape[each.axis])
    if not isinstance(mark, One | Total) and private.intersection(axes) and batch.records > 1:
        fixed = (value.shape[axis] for axis in axes if axis not in private)
        batch.numbers.read_sizes(exit_at(call.name), fixed, lengths)
    else:
        batch.numbers.read_fixed(value.shape[axis] for axis in axes)
    is_picked = isinstance(mark, Rows) and not batch.splitter.is_regular(mark)
    if is_picked or (isinstance(mark, Mixed) and value.ndim and len(value) != batch.numbers.rows):
        batch.numbers.escape(exit_at(call.name), [*value.shape[: getattr(mark, "axis", 0) + 1]][-1:])


def _branched(batch: Batch, call: Call, answer: bool) -> None:
    """Python may branch on the batch only where each record alone would take the same branch."""
    if call.name in ("equal", "allclose"):
        is_agreed = answer
    else:
        shares = getattr(call.marked[0][1], "shares", None)
        own = shares and call.name in ("__bool__", "is_nonzero", "item") and shares()
        is_agreed = isinstance(own, Tensor) and bool((own.bool() == answer).all())
    if not is_agreed and not batch.problem and not _is_in_a_metric():
        batch.problem = Mixed.by(
            "if", "branches on the batch, where its records alone would not agree", BRANCH
        )


def left_torch(batch: Batch, call: Call, result: Any) -> None:
    """For a call that has read records, and whose result holds no tensor."""
    mark, is_one_record = call.marks[0], all(isinstance(each, One) for each in call.marks)
    if isinstance(result, bool) and call.name in LEAVING and not is_one_record:
        _branched(batch, call, result)
    if isinstance(result, bool | str | None | torch.dtype | torch.device | torch.layout):
        return
    if batch.records > 1:
        batch.numbers.escape(exit_at(call.name), result)
    is_column = call.name == "tolist" and isinstance(mark, Rows) and not mark.axis
    if isinstance(result, list | np.ndarray):
        if not (is_column or isinstance(mark, One)):
            mark = Mixed.by(call.name, "takes the batch out of torch", STAY_IN_TORCH)
        batch.marks.set(result, mark)


def _is_in_a_metric() -> bool:
    """torchmetrics branches on the batch only to update its totals."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_globals.get("__name__") == "torchmetrics.metric" for frame in frames)


def look(batch: Batch, hook: Callable[[Tensor], Any], mixed: Mixed, gradient: Tensor) -> None:
    """A hook may log a batch's gradient. What it made of it could mix the records."""
    batch.marks.set(seen := gradient.clone(), mixed)
    if hook(seen) is not None:
        raise NoiseplanError(mixed.problem)


def unseen(batch: Batch, call: Call, result: Any) -> None:
    """For a kernel that has run without passing `follower.run`."""
    if operations.is_an_exchange(call.func):
        return _received(batch, call, result)
    mark: Mark | None = batch.numbers.suspect(call)
    if call.name == "lift_fresh" and (array := batch.arrays.get(result.data_ptr())) is not None:
        mark = batch.marks.of(array) if array.shape == result.shape else mark
    elif call.name in ("detach", "alias") and call.marked:  # as in Variable(x) or nn.Parameter(x)
        mark = batch.marks.of(call.args[0])
    elif call.reads_records:
        mark = Mixed.by(call.name, "runs where it cannot be followed, as in TorchScript")
        if isinstance(result, int | float):
            batch.numbers.escape(exit_at(call.name), result)
    if isinstance(mark, Mixed):
        for target in call.targets:
            batch.marks.spoil(target, mark)
    for output in operations.tensors(result) if mark else ():
        batch.marks.set(output, mark)


def _received(batch: Batch, call: Call, result: Any) -> None:
    """An exchange writes into its first argument. That may be the loss itself, summed for a log."""
    mixed = Mixed.by(call.name, "takes values from another process", "Exchange them after step().")
    batch.numbers.escape(exit_at(call.name))
    for tensor in operations.tensors(call.args[0], result):
        if held := batch.state.tensors.get(operations.memory_of(tensor)):
            raise NoiseplanError(
                f"An exchange between processes writes into {held[0]} while a batch is out, and what "
                "arrives could come from another's records. Exchange it after step()."
            )
        batch.marks.spoil(tensor, mixed, spares_totals=True)


def before_exchange(batch: Batch, args: Any) -> None:
    """In a batch of one record, a number that is sent becomes a total, whose share is a copy of it."""
    sent = set(map(operations.memory_of, operations.tensors(args)))
    for number in batch.marks.single_numbers() if batch.records == 1 else ():
        if operations.memory_of(number) in sent:
            batch.marks.set(number, Total(partial(Tensor.unsqueeze, number.clone(), 0), "mean"))


def with_own_shares(batch: Batch, call: Call) -> Call:
    """In a batch of one record, a loss gets that record's share in place of what an exchange summed."""
    sent = {id(x): m for x, m in call.marked if isinstance(m, Total) and not is_neutral(m)}
    if not (sent and any(x.requires_grad for x in tensors_in(call.operands))):
        return call
    if any(id(x) in sent for x in call.targets):
        return call
    shares = {key: total.shares()[0] for key, total in sent.items()}
    for share in shares.values():
        batch.marks.set(share, One(0))
    return batch.call(call.func, *operations.replaced((call.args, call.kwargs), shares))
