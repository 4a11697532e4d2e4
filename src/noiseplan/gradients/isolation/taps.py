"""The nodes of the autograd graph at which each record's gradient is recorded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from noiseplan.gradients.factors import Gradients

Records = NDArray[np.int64]
"""Places in a batch, in rising order."""
Rule = Callable[[Any, Tensor], Gradients]
"""From a layer's input and backprop, both with the axes (paths, records), to a parameter's gradients."""


@dataclass
class Use:
    """One use of some parameters by a group of records, as a backward pass saw it."""

    rules: dict[int, Rule]
    """By the parameter's position."""
    records: Records
    inputs: Tensor | None
    backprops: Tensor
    scale: float = 1.0
    """What turns `backprops` into those of the records' own losses."""

    def gradients(self, records: Records, dtype: torch.dtype) -> dict[int, Gradients]:
        """Of some of its records."""
        inputs, backprops = self.inputs, self.backprops
        if len(records) < len(self.records):
            rows = torch.from_numpy(self.records.searchsorted(records)).to(backprops.device)
            inputs, backprops = None if inputs is None else inputs[rows], backprops[rows]
        if inputs is not None:
            inputs = (inputs.to(dtype) if inputs.is_floating_point() else inputs)[None]
        return {index: rule(inputs, backprops.to(dtype)[None]) for index, rule in self.rules.items()}


Report = Callable[[list[Use]], None]


def cohorts(uses: Sequence[Use]) -> list[tuple[Records, list[Use]]]:
    """Parts the records so that those in a cohort have the same uses, and no others."""
    groups = list({use.records.tobytes(): use.records for use in uses}.values())
    if len(groups) < 2:
        return [(group, list(uses)) for group in groups]
    everyone = np.unique(np.concatenate(groups))
    _, labels = np.unique([np.isin(everyone, group) for group in groups], axis=1, return_inverse=True)
    found = [everyone[labels.ravel() == label] for label in range(labels.max() + 1)]
    by_first: dict[int, list[Use]] = {int(records[0]): [] for records in found}
    for use in uses:
        for first in by_first.keys() & use.records.tolist():
            by_first[first].append(use)
    return [(records, by_first[int(records[0])]) for records in found]


class Tap(torch.autograd.Function):
    """Passes tensors through, and on the way back hands `record` the layer's input and their gradients.

    `anchor` makes it part of the graph, though nothing before it may need a gradient. A backward pass that
    skips the anchor wants only the inputs' gradients, as for an adversarial example.
    """

    @staticmethod
    def forward(ctx: Any, record: Any, anchor: Tensor, inputs: Tensor | None, *outputs: Tensor) -> Any:
        ctx.record = record
        ctx.save_for_backward(inputs)
        ctx.set_materialize_grads(False)
        # Not the outputs themselves, which would become views that an in-place ReLU may not touch.
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *backprops: Tensor | None) -> Any:
        trains = torch._C._will_engine_execute_node(ctx.next_functions[0][0])
        ctx.record(ctx.saved_tensors[0], backprops if trains else [None] * len(backprops))
        return None, None, None, *backprops
