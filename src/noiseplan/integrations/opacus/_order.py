"""Refuses a batch whose rows were put in another order, as a sort by length does.

A unit's rows are known by their places. Once sorted, one user's rows would shift everyone else's into other
units, and so move the clipped sum by many clips.
"""

from collections.abc import Callable
from copy import copy
from typing import Any

import torch
from torch import Tensor

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus._calls import has_rows
from noiseplan.integrations.opacus._origins import tensors_in

REORDERED = (
    "{} puts the rows of a batch in another order, so the rows of different units would be clipped as one. "
    "With Units, keep them in the order that they came in. pack_padded_sequence takes enforce_sorted=False."
)
TRIALS = 16
"""A random field can look reordered by chance, but not so often."""
COLUMNS = 4096


def collated_in_order(collate: Callable[[list[Any]], Any], records: list[Any]) -> Any:
    """`collate(records)`, if its rows move along when the records do."""

    def run(listed: list[Any]) -> Any:
        return collate([copy(r) if not isinstance(r, Tensor) else r for r in listed])  # It may pop from them.

    def reorders(batch: Any) -> bool:
        rolled = tensors_in(run(records[1:] + records[:1]))
        strays = [
            place
            for place, (before, after) in enumerate(zip(tensors_in(batch), rolled, strict=False))
            if has_rows(before, len(records))
            and _is_dense(before)
            and _is_reordered(before.roll(-1, 0), after)
        ]
        if not strays:
            return False
        # Offsets, and tables that the records share, differ between the rows of one record too.
        alike = enumerate(tensors_in(run(records[:1] * len(records))))
        return any(place in strays and bool((field == field[:1]).all()) for place, field in alike)

    if reorders(batch := run(records)) and all(reorders(run(records)) for _ in range(TRIALS)):
        raise NoiseplanError(REORDERED.format("The collator"))
    return batch


def check_inputs(inputs: list[Tensor], batch: list[Tensor]) -> None:
    """Of the model. A row of one number says too little: `1 - labels` can be the labels in another order."""
    for x in inputs:
        if _is_dense(x) and x.shape[1:].numel() > 1:
            fields = [field.to(x) for field in batch if _is_dense(field) and field.shape == x.shape]
            if not any(torch.equal(x, f) for f in fields) and any(_is_reordered(f, x) for f in fields):
                raise NoiseplanError(REORDERED.format("The training loop"))


def _is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not (x.is_nested or x.is_complex())


def _is_reordered(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or not one.numel():
        return False
    one, other = (x.reshape(len(x), -1) for x in (one, other))
    stride = 1 + one.shape[1] // COLUMNS  # Sorting every column of a batch of images would take long.
    one, other = one[:, ::stride], other[:, ::stride]
    return not torch.equal(one, other) and torch.equal(one.sort(0).values, other.sort(0).values)
