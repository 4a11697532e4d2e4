"""Reads a dataset of (inputs, target) pairs as columns, and gives it back standardised."""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

from noiseplan.arguments import is_a_list
from noiseplan.errors import NoiseplanError
from noiseplan.tables.folding import Scales, exact
from noiseplan.training.batches.units import Units, records_in

BLOCK_ENTRIES = 2**20


def as_dataset(given: Any) -> Any:
    """Arrays, tensors or data frames, as in (inputs, targets), become a TensorDataset."""
    if hasattr(given, "columns") and hasattr(given, "iloc"):
        raise NoiseplanError("Part the frame into its inputs and its target, and pass (inputs, target).")
    is_pair = isinstance(given, tuple | list) and len(given) == 2 and not isinstance(given[0], Mapping)
    if not (is_pair and all(is_a_list(part) and len(part) > 2 for part in given)):
        return given
    if len(given[0]) != len(given[1]):
        raise NoiseplanError("The inputs and the targets differ in length. Give each a row for each record.")
    try:
        return TensorDataset(*(part if isinstance(part, Tensor) else _numbers(part) for part in given))
    except (TypeError, ValueError):  # Its own message would quote a record.
        raise NoiseplanError(
            "The table has a column that is not numbers. Encode text by a public list of its values, as "
            "one-hot columns for inputs and as 0, 1, 2, ... for classes."
        ) from None


def _numbers(part: Any) -> Tensor:
    if (array := np.asarray(part)).dtype == object:  # as for a frame whose columns differ in type
        array = part.to_numpy(float, na_value=np.nan) if hasattr(part, "to_numpy") else array.astype(float)
    return torch.tensor(np.ascontiguousarray(array))


def in_type_of(model: nn.Module, dataset: Any) -> Any:
    """NumPy's float64, and a table of counts, become what the model computes in. Tokens stay whole."""
    if type(dataset) is not TensorDataset:
        return dataset
    dtype = next(each.dtype for each in model.parameters() if each.requires_grad)
    parts = [part.to(dtype) if part.dtype == torch.float64 else part for part in dataset.tensors]
    first = next(
        layer for layer in model.modules() if next(layer.parameters(recurse=False), None) is not None
    )
    if isinstance(first, nn.Linear) and parts[0].ndim == 2 and parts[0].shape[1] == first.in_features:
        parts[0] = parts[0].to(dtype)
    return TensorDataset(*parts)


def first_pair(dataset: Any) -> tuple[Tensor, Tensor] | None:
    """Record 0, if it is two arrays of numbers. Only their shapes and types may be used."""
    record = records_in(dataset)[0]
    try:
        inputs, target = map(torch.as_tensor, record if isinstance(record, tuple | list) else ())
    except (TypeError, ValueError, RuntimeError):
        return None
    return inputs, target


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
                    parts = [[exact(records.tensors[side][block])] for side in self._sides]
                else:
                    pairs = [records[row] for row in block.tolist()]
                    # Before they are joined: one record's type must not decide how the others are rounded.
                    parts = [[exact(pair[side])[None] for pair in pairs] for side in self._sides]
                columns = [
                    torch.cat(part).reshape(len(block), self.widths[side])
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
            self._part(part, own) if len(own.means) else part
            for part, own in zip(pair, self.scales, strict=True)
        )

    def _part(self, values: Any, scales: Scales) -> Tensor:
        values, width = values if isinstance(values, Tensor) else exact(values), len(scales.means)
        blocks = values.detach().reshape(-1, width).split(max(1, BLOCK_ENTRIES // width))
        return torch.cat([scales.standardised(each).to(self.dtype) for each in blocks]).view(values.shape)
