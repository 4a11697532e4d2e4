"""Sums and means over a batch, and the little that may be done with them.

A `Total` carries what it would be for each record alone, and the backward pass starts from that. So the
batch's size scales no gradient, whether the loss is a sum or a mean.
"""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.losses import reduction_of
from noiseplan.gradients.operations import named
from noiseplan.gradients.products import wide_type
from noiseplan.training.loop import padding, safe
from noiseplan.training.loop.batch import Batch
from noiseplan.training.loop.marks import Call, Mark, Mixed, One, Reduction, Rows, Terms, Total, is_neutral
from noiseplan.training.loop.safe import crosses_rows

ADDING = {"add", "radd", "sub", "subtract", "rsub"}
_FLOORING = {"clamp", "clamp_min", "clip", "max", "maximum"}
_CASTING = {"to", "cpu", "cuda", "type", "type_as", "float", "double", "half", "bfloat16", "long", "clone"}
_LINEAR = _CASTING | safe.RESHAPING | safe.JOINING
_LINEAR |= {"neg", "contiguous", "getitem", "unbind", "sum", "mean", "pos"}


def reduced(batch: Batch, call: Call) -> tuple[Any, Mark] | None:
    """For a sum, a mean or one of torch's losses over all the records. None for any other call."""
    reduction = reduction_of(call.func, call.kwargs)
    if reduction in (None, "none"):
        if call.name not in safe.ADDING_UP | safe.NORMS or not isinstance(call.marks[0], Rows):
            return None
        if not crosses_rows(call):
            return None
        reduction = "mean" if "mean" in call.name else "sum"
    if call.name in safe.NORMS:
        if (order := call.argument(1, "p", "ord")) not in (1, 2, "fro", None):
            return None
        reduction = "sum" if order == 1 else "root"
    source = call.marked[0][0]
    pieces = batch.by_record(call, unpadded=True)
    if pieces is None or len({x.shape[1:] for _, x in pieces}) > 1:
        return call.mixed(padding.FAULT, padding.REMEDY) if padding.paddings(call) else call.mixed()
    shares = batch.splitter.stacked(pieces)
    kind: Reduction = "mean" if reduction == "batchmean" else reduction  # type: ignore[assignment]
    is_count = call.name == "count_nonzero" or (
        call.name == "sum" and not source.requires_grad and _is_mask(source)
    )
    is_corrected = shares.requires_grad and kind != "root"
    value = (shares.mean(0) if kind == "mean" else shares.sum(0)) if is_corrected else call()
    return value, Total(lambda: shares, kind, is_count)


def _is_mask(values: Tensor) -> bool:
    """Any other weights would cancel in a record's own ratio."""
    return not values.is_floating_point() or bool(((values == 0) | (values == 1)).all())


def of_totals(batch: Batch, call: Call) -> tuple[Any, Mark | None]:
    """For a call whose marked operands are all totals."""
    marks: list[Total] = call.marks
    varying = [mark for mark in marks if not is_neutral(mark)]
    if not varying:
        return _of_neutrals(batch, call)
    first, operands = varying[0], [x for x in call.operands if isinstance(x, Tensor | int | float)]
    reductions = {mark.reduction for mark in varying}
    found = replace(
        first,
        reduction=first.reduction if len(reductions) == 1 else "both",
        is_count=first.is_count and len(marks) == 1,
        is_guessed=any(mark.is_guessed for mark in varying),
    )
    factor: Any = None
    if "root" in reductions:
        if not (call.name == "square" or (call.name == "pow" and call.args[1:] == (2,))):
            return _refused(call)
        found = replace(found, reduction="sum")
    elif (
        call.name in safe.DIVIDING and len(marks) == 2 and [*map(call.mark_of, operands)] == marks == varying
    ):
        return _ratio(call, *marks)
    elif call.name in safe.SCALING:
        if len(varying) > 1 or call.kwargs.get("rounding_mode"):
            return _refused(call)
        if call.name in safe.DIVIDING and call.mark_of(operands[0]) is not first:
            return _refused(call)
        if (scaled := _scaled(batch, call, found, operands)) is None:
            return _refused(call)
        found, factor = scaled
    elif found.is_count and call.name in ADDING | _FLOORING:
        # As in `count + 1e-8`. A larger term may be of the whole batch, as in `mask.numel() - count`.
        if any(x is not call.marked[0][0] and torch.as_tensor(x).abs().max() > 1 for x in operands):
            return _refused(call)
    elif call.name not in ADDING | _LINEAR:
        return _refused(call)
    if (pieces := batch.by_record(call)) is None:
        return _refused(call)
    shares = batch.splitter.stacked(pieces)
    if factor is not None:
        shares = shares * shares.new_tensor(factor, dtype=wide_type(shares)).view(
            -1, *[1] * (shares.ndim - 1)
        )
    return call(), replace(found, shares=lambda: shares)


def _of_neutrals(batch: Batch, call: Call) -> tuple[Any, Mark | None]:
    """A loop may only be logging the weights, so nothing is computed for each record until it is needed."""

    @cache
    def shares() -> Tensor:
        with torch.enable_grad():
            if (pieces := batch.by_record(call)) is None:
                raise NoiseplanError(Mixed.by(call.name).problem)
            return batch.splitter.stacked(pieces)

    is_weights = all(mark.reduction == "weights" for mark in call.marks)
    if is_weights and call.name == "data" and call.targets:  # as in model.to(), which moves no record
        return call(), None
    if call.targets:
        shares()
    if not isinstance(result := call(), Tensor):
        return result, Mixed.by(call.name, "splits a tensor that all records share")
    if is_weights and not result.requires_grad:
        return result, None
    return result, Total(shares, "weights" if is_weights else "shared")


def _scaled(batch: Batch, call: Call, total: Total, operands: list[Any]) -> tuple[Total, Any] | None:
    """A sum over the number of rows is a mean. Also gives what then corrects each record's share."""
    numbers, sizes = batch.numbers, batch.splitter.sizes
    number = next((x for x in operands if not isinstance(x, Tensor)), None)
    if number is None:
        return total, None
    shrinks = (abs(number) > 1) == (call.name in safe.DIVIDING)
    total = replace(total, is_guessed=total.is_guessed or numbers.may_follow_size(number))
    if (shrinks or total.is_count) and batch.is_padded_length(number):
        return None
    if not numbers.is_size(number, [numbers.rows], "multiple"):
        return total, None
    if total.is_count or total.reduction != ("sum" if shrinks else "mean"):
        return None
    ratio = numbers.rows / sizes
    return replace(total, reduction="mean" if shrinks else "sum"), ratio if shrinks else 1 / ratio


def _ratio(call: Call, above: Total, below: Total) -> tuple[Any, Mark]:
    """For `losses.sum() / mask.sum()`: the mean over the records of their own ratios."""
    sums, counts = above.shares(), below.shares()
    if not (
        above.reduction == "sum" and below.is_count and sums.requires_grad and sums.ndim == counts.ndim == 1
    ):
        return _refused(call)
    shares = sums / torch.where(counts == 0, 1, counts).to(sums)
    value = call.args[0].copy_(shares.mean()) if named(call.func)[1] else shares.mean()
    return value, Total(lambda: shares, "mean")


def _refused(call: Call) -> tuple[Any, Mark]:
    return call.mixed("takes a statistic of the whole batch, or is not linear in the records' losses")


def of_several(batch: Batch, call: Call) -> tuple[Any, Mark]:
    """For the pieces of different records, as a Python loop over a batch stacks them or adds them up."""
    if call.name in safe.JOINING:
        result, parts = call(), call.argument(0, "tensors")
        axis = safe.cut_axis(call, result.ndim)
        if all(isinstance(call.mark_of(part), One) for part in parts):
            sizes = [1 if call.name == "stack" else part.shape[axis] for part in parts]
            owners = np.array([call.mark_of(part).record for part in parts])
            if len(set(owners)) == batch.records:
                return result, Rows(axis, owners.repeat(sizes))
        return result, Mixed.by(call.name, "joins only some of the records")
    if call.name not in ("add", "radd") or call.kwargs or len(call.args) != 2 or len(call.marked) != 2:
        return call.mixed()
    terms: dict[int, Tensor] = {}
    for value, mark in call.marked:
        if not isinstance(mark, One | Terms) or value.shape != call.args[0].shape:
            return call.mixed()
        own = mark.by_record if isinstance(mark, Terms) else {mark.record: value.clone()}
        for record, term in own.items():
            terms[record] = terms[record] + term if record in terms else term
    return call(), Terms(terms)
