"""Refuses a table with a record that training would pass over without a word, or stop at."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import TensorDataset

from noiseplan.errors import NoiseplanError
from noiseplan.tables.records import Table, first_pair
from noiseplan.training.batches.signature import arrays_in
from noiseplan.training.batches.units import records_in


def check_records(dataset: Any, *, fills_missing: bool, labels: list[int] | None = None) -> None:
    """`labels` are the loss's classes, and then the one that it ignores. Images are not read for this."""
    records = records_in(dataset)
    if isinstance(records[0], Mapping):
        return _check_fields(records)
    if not (pair := first_pair(dataset)):
        return None
    is_row = pair[0].ndim == 1
    if not (is_row or pair[1].is_floating_point() or type(records) is TensorDataset):
        return None
    table = Table(dataset, (pair[0].numel() * is_row, pair[1].numel()))
    for block in table.blocks(np.arange(len(records))):
        inputs, targets = (part.numpy() for part in block.split(table.widths, 1))
        if not np.isfinite(targets).all():
            raise NoiseplanError(
                "A target is missing (NaN or infinite), so its record could teach nothing. Leave it out."
            )
        if labels and not np.isin(targets, labels).all():
            raise NoiseplanError(
                f"A target is no whole number from 0 to {len(labels) - 2}. The loss needs an output for each "
                "class, numbered from 0. For two classes and one output, use BCEWithLogitsLoss."
            )
        if len(gaps := np.flatnonzero(~np.isfinite(inputs).all(0))) and not fills_missing:
            raise NoiseplanError(
                f"Input column {gaps[0]} has a missing value (NaN or infinite). Fill it with a public value. "
                'Or, if the inputs are standardised, pass missing="mean" to use the column\'s private mean.'
            )
    return None


def _check_fields(records: Any) -> None:
    def has_fractions(field: Any) -> bool:
        return any(each.dtype.kind == "f" and each.ndim <= 1 for each in arrays_in(field))

    names = [name for name, field in records[0].items() if has_fractions(field)]
    for record in map(records.__getitem__, range(len(records) if names else 0)):
        for name in names:
            if record[name] is None or any(np.isnan(each).any() for each in arrays_in(record[name])):
                raise NoiseplanError(
                    f"A record's {name!r} has a missing value. Fill it with a public value, or give the "
                    'records as (inputs, target) pairs, with missing="mean".'
                )
