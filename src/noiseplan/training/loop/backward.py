"""Turns the loop's backward pass into one from each record's own loss."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.operations import operands
from noiseplan.privacy.plan import Plan
from noiseplan.training.loop import follower
from noiseplan.training.loop.batch import Batch
from noiseplan.training.loop.marks import FOREIGN, Call, Mark, Mixed, One, Rows, Total

GUESSED = (
    "The loss is scaled by a plain number after the loop has read the batch's size, and comes out as a "
    "{found} over the records, where the plan says {planned}. If that number follows the size, which is "
    "private, one record would change the others' gradients. End the loss in .mean() or .sum(), and scale "
    "the records' losses before that."
)
_SEEDS = ("gradient", "grad_tensors", "grad_outputs")
_OPTIONS = ("retain_graph", "create_graph", "inputs", "allow_unused", "materialize_grads")


def roots_of(batch: Batch, call: Call, plan: Plan, weight: float) -> Callable[[], Any] | Mixed:
    """The pass that gives each record `weight` times its own gradient, or why there is none."""
    outputs = operands(call.args[:1])
    given = next((call.kwargs[key] for key in _SEEDS if key in call.kwargs), None)
    seeds = [None] * len(outputs) if given is None else operands([given])
    roots = []
    for output, seed in zip(outputs, seeds, strict=True):
        if seed is not None:
            output = follower.run(batch, batch.call(torch.mul, (output, seed), {}))
            output = follower.run(batch, batch.call(torch.sum, (output,), {}))
        elif output.numel() != 1 or not output.requires_grad:
            return FOREIGN  # torch will say what is wrong.
        if isinstance(root := own_losses(batch, output, plan), Mixed):
            return root
        roots.append(root)
    options = {key: value for key, value in call.kwargs.items() if key in _OPTIONS}
    wanted = operands([options.get("inputs")])
    if any(id(x) in batch.isolator.positions for x in wanted):
        raise NoiseplanError(
            "backward(inputs=) cannot name trained parameters. To leave some out of a loss, freeze them for "
            "its forward pass."
        )
    weights = [torch.full_like(root, weight) for root in roots]
    if call.func is torch.autograd.grad:
        return partial(torch.autograd.grad, roots, call.args[1], weights, **options)
    return partial(torch.autograd.backward, roots, weights, **options)


def own_losses(batch: Batch, loss: Tensor, plan: Plan) -> Tensor | Mixed:
    """What the loss is for each record alone, or why that is not known."""
    mark = batch.completed(batch.mark_of(loss))
    if problem := mark if isinstance(mark, Mixed) else batch.problem:
        return problem
    if isinstance(mark, One):
        return loss if batch.records == 1 else Mixed.by("backward", "starts from only one of the records")
    if not isinstance(mark, Total):
        return FOREIGN
    if mark.reduction == "root":
        return Mixed.by("norm", "is the root of a sum over the batch")
    is_size_secret = batch.numbers.is_size_secret
    if batch.early_division:
        division, has_gradient = batch.early_division
        if mark.reduction != "mean" or (has_gradient and is_size_secret):
            return division
    if mark.is_guessed and is_size_secret and mark.reduction != plan.loss_reduction:
        found = "sum and a mean" if mark.reduction == "both" else mark.reduction
        return Mixed(GUESSED.format(found=found, planned=plan.loss_reduction))
    return mark.shares()


def mark_gradients(batch: Batch, call: Call, result: Any, problem: Mixed | None) -> Any:
    """A tensor's gradient has its rows, unless the loss mixed the records."""
    marks = batch.marks
    pooled = problem or Mixed.by("grad", "gives a gradient that is summed over the records")

    def of_gradient(mark: Mark | None) -> Mark:
        if problem or not isinstance(mark, Rows | One):
            return pooled
        return mark if isinstance(mark, One) else Rows(mark.axis, mark.owners, mark.padding)

    pairs = [(leaf, leaf.grad) for leaf in marks.leaves()]
    if call.func is torch.autograd.grad:
        pairs = list(zip(operands(call.args[1:2]), result, strict=True))
    for tensor, gradient in pairs:
        if gradient is not None and not isinstance(marks.of(gradient), Mixed):
            marks.set(gradient, of_gradient(marks.of(tensor)))
            batch.held.append(gradient)
    return result
