"""Finds the layers into which standardising can be folded, by trying it on made-up inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from noiseplan.errors import MODEL_FAILURES
from noiseplan.simulate.network.copying import copy_of
from noiseplan.tables.folding import Ends

MADE_UP_ROWS = 4
FAR = 1e6
"""Made-up columns lie this far out on each side, so that a clamp or a last ReLU shows."""


@torch.no_grad()
def ends_of(model: nn.Module, like: Tensor, *, inputs: bool, targets: int) -> Ends:
    """The ends for which folding changes nothing, on inputs of the shape and type of `like`.

    `inputs` asks for the readers, and `targets` for a writer of so many columns.
    """
    trial, random = copy_of(model).eval(), torch.Generator("cpu").manual_seed(0)
    own: dict[Any, Any] = dict(zip(trial.modules(), model.modules(), strict=True))

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random, device="cpu", dtype=torch.float64)

    rows = (normal(MADE_UP_ROWS, *like.shape) * like.is_floating_point()).to(like)
    try:
        for parameter in filter(lambda each: each.requires_grad, trial.parameters()):
            parameter.add_(0.1 * normal(*parameter.shape).to(parameter))  # Zeros would hide a path.
        found = _candidates(trial, rows)
        is_read = inputs and found.readers and _folds(trial, Ends(found.readers), rows, normal)
        is_written = found.widths[1] == targets > 0 and _folds(trial, Ends((), found.writer), rows, normal)
    except MODEL_FAILURES:  # Training names the cause, if it fails too.
        return Ends()
    return Ends(
        tuple(map(own.__getitem__, found.readers)) if is_read else (),
        own[found.writer] if is_written else None,
    )


def _candidates(model: nn.Module, rows: Tensor) -> Ends:
    calls: list[tuple[nn.Linear, Tensor, Tensor]] = []
    for layer in model.modules():
        is_plain = type(layer) is nn.Linear and "weight" in layer._parameters  # Pruning computes it afresh.
        if is_plain and all(each.requires_grad for each in layer.parameters()):
            layer.register_forward_hook(lambda own, read, out: calls.append((own, read[0], out.clone())))
    outputs = _numbers(model(rows))
    readers = dict.fromkeys(layer for layer, read, _ in calls if read.equal(rows.flatten(1)))
    return Ends(
        tuple(readers), next((layer for layer, _, out in calls if _numbers(out).equal(outputs)), None)
    )


def _folds(model: nn.Module, ends: Ends, rows: Tensor, normal: Callable[..., Tensor]) -> bool:
    expected, restore, width = _numbers(model(rows)), ends.snapshot(), sum(ends.widths)
    for side in (FAR, -FAR):
        inputs, targets = ends.scales(side * (2 + normal(width).abs()), FAR / 10 * (1 + normal(width).abs()))
        ends.fold(inputs, targets)
        found = _numbers(model(inputs.inverse.standardised(rows).to(rows) if ends.readers else rows))
        restore()
        if ends.writer:
            found = targets.standardised(found.view(MADE_UP_ROWS, -1)).flatten()
        if not (found - expected).norm() <= 1e-3 * expected.norm():
            return False
    return True


def _numbers(outputs: Any) -> Tensor:
    return torch.cat(
        [leaf.flatten().cpu().double() for leaf in tree_leaves(outputs) if torch.is_tensor(leaf)]
    )
