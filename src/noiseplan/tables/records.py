"""Reads a dataset of (inputs, target) pairs as columns, and gives it back standardised."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from noiseplan.errors import NoiseplanError
from noiseplan.tables.folding import Scales
from noiseplan.training.batches.units import Units, records_in

BLOCK_ENTRIES = 2**20


def as_dataset(given: Any, dtype: torch.dtype) -> Any:
    """A tuple of arrays, tensors or data frames, with a row for each record, becomes a TensorDataset."""
    if not (isinstance(given, tuple) and given and all(getattr(part, "shape", ()) for part in given)):
        return given
    if len({len(part) for part in given}) > 1:
        raise NoiseplanError("The inputs and the targets differ in length. Give each a row for each record.")
    try:
        parts = [part if isinstance(part, Tensor) else torch.tensor(_numbers(part)) for part in given]
    except (TypeError, ValueError):  # Its own message would quote a record.
        raise NoiseplanError(
            "The table has a column that is not numbers. Encode text by a public list of its values, as "
            "one-hot columns for inputs and as 0, 1, 2, ... for classes."
        ) from None
    return TensorDataset(*(part.to(dtype) if part.is_floating_point() else part for part in parts))


def _numbers(part: Any) -> np.ndarray:
    array = np.asarray(part)  # A frame with columns of several types gives objects.
    return np.ascontiguousarray(array, float if array.dtype == object else None)


def first_pair(dataset: Any) -> tuple[Tensor, Tensor] | None:
    """Record 0, if it is two arrays of numbers. Only their shapes and types may be used."""
    record = records_in(dataset)[0]
    try:
        inputs, target = map(torch.as_tensor, record if isinstance(record, tuple | list) else ())
    except (TypeError, ValueError, RuntimeError):
        return None
    return inputs, target


def check_missing(dataset: Any, first: tuple[Tensor, Tensor], *, may_miss_inputs: bool) -> None:
    """Training would pass over such a record without a word. Of inputs, only rows are checked."""
    table = Table(dataset, (first[0].numel() * (first[0].ndim == 1), first[1].numel()))
    for block in table.blocks(np.arange(len(records_in(dataset)))):
        in_inputs, in_targets = (~block.isfinite()).any(0).split(table.widths)
        if in_targets.any():
            raise NoiseplanError(
                "A target is missing (NaN or infinite), so its record could teach nothing. Leave it out."
            )
        if in_inputs.any() and not may_miss_inputs:
            raise NoiseplanError(
                f"Input column {int(in_inputs.nonzero()[0])} has a missing value (NaN or infinite). With "
                'missing="mean", a standardised column\'s private mean takes its place, in training and in '
                "prediction. Or else fill it with a public value."
            )


@dataclass(frozen=True)
class Table:
    """The columns of the inputs, and then those of the target. A part of width 0 is left out."""

    dataset: Any
    widths: tuple[int, int]

    def unit_rows(self) -> Iterator[Tensor]:
        """A row for each unit of privacy. A user's is their first record."""
        is_grouped = isinstance(self.dataset, Units)
        return self.blocks(self.dataset._first_records() if is_grouped else np.arange(len(self.dataset)))

    def blocks(self, rows: np.ndarray) -> Iterator[Tensor]:
        records = records_in(self.dataset)
        for block in torch.from_numpy(rows).split(max(1, BLOCK_ENTRIES // sum(self.widths))):
            try:
                if type(records) is TensorDataset:
                    parts = [[records.tensors[side][block]] for side in self._sides]
                else:
                    pairs = [records[row] for row in block.tolist()]
                    parts = [[torch.as_tensor(pair[side])[None] for pair in pairs] for side in self._sides]
                columns = [
                    torch.cat(part).detach().cpu().double().reshape(len(block), self.widths[side])
                    for side, part in zip(self._sides, parts, strict=True)
                ]
            except (TypeError, ValueError, RuntimeError):
                raise NoiseplanError(
                    "The records differ in shape, or one holds something other than numbers. Give each the "
                    "same columns, with NaN for a missing value."
                ) from None
            yield torch.cat(columns, 1)

    @property
    def _sides(self) -> list[int]:
        return [side for side, width in enumerate(self.widths) if width]

    def standardised(self, scales: tuple[Scales, Scales], dtype: torch.dtype) -> Any:
        """The same kind of dataset. Any but a TensorDataset is still read afresh at each use."""
        records = _Standardised(records_in(self.dataset), scales, dtype)
        scaled = (
            TensorDataset(*records.scaled(records.raw.tensors))
            if type(records.raw) is TensorDataset
            else records
        )
        if not isinstance(self.dataset, Units):
            return scaled
        units = copy(self.dataset)
        units._dataset = scaled
        return units


@dataclass(frozen=True)
class _Standardised(Dataset[Any]):
    raw: Any
    scales: tuple[Scales, Scales]
    dtype: torch.dtype

    def __len__(self) -> int:
        return len(self.raw)

    def __getitem__(self, row: int) -> tuple[Any, ...]:
        return self.scaled(self.raw[row])

    def scaled(self, pair: Any) -> tuple[Any, ...]:
        """Of one record, or of a row for each."""
        return tuple(
            self._part(torch.as_tensor(part), own) if len(own.means) else part
            for part, own in zip(pair, self.scales, strict=True)
        )

    def _part(self, values: Tensor, scales: Scales) -> Tensor:
        rows = (
            values.detach().reshape(-1, len(scales.means)).split(max(1, BLOCK_ENTRIES // len(scales.means)))
        )
        return torch.cat([scales.standardised(each).to(self.dtype) for each in rows]).view(values.shape)
