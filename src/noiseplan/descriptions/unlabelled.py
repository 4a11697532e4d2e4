"""Public inputs with no targets, as records that a simulation can read."""

from collections.abc import Mapping
from typing import Any

import torch

from noiseplan.descriptions.feeding import Reader
from noiseplan.errors import NoiseplanError
from noiseplan.simulate.batches import MIN_RECORDS, Collated, collate, is_indexable


class _Unlabelled:
    """Inputs as records, with a target that nothing reads."""

    def __init__(self, inputs: Any) -> None:
        self._inputs = inputs

    def __len__(self) -> int:
        return len(self._inputs)

    def __getitem__(self, row: int) -> tuple[Any, int]:
        return self._inputs[row], 0


def unlabelled(inputs: Any, collate_fn: Any = None) -> Any:
    """A `collate_fn` for dict records can pad them without their labels too."""
    if not isinstance(inputs[0], Mapping):
        return _Unlabelled(inputs)
    read = Reader(inputs.__getitem__, collate_fn, torch.device("cpu"), lambda batch: (batch, ()))
    return Collated(len(inputs), read, read.record_bytes)


def check_inputs(inputs: Any, collate_fn: Any = None) -> None:
    if not is_indexable(inputs) or isinstance(inputs, dict) or len(inputs) < MIN_RECORDS:
        raise NoiseplanError(
            f"public_inputs must be a tensor, list or Dataset of at least {MIN_RECORDS} inputs of the model."
        )
    collate(unlabelled(inputs, collate_fn), [0])
