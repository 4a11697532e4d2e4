"""Refuses datasets that TRL would not prepare one record at a time."""

from collections.abc import Mapping
from typing import Any

import datasets
from trl.data_utils import is_conversational, is_conversational_from_value

from noiseplan.errors import NoiseplanError
from noiseplan.training.checks.validation import dataset_length

_REFUSED_COLUMNS = {
    "seq_lengths": "its rows are packed, so one example may have changed many. Pass the examples unpacked",
    **dict.fromkeys(
        ("image", "images"), "these trainers take only text. For images, use PlanTrainer with a data_collator"
    ),
}


def check_records(dataset: Any) -> None:
    """TRL reads the form of all records from the first, which would let that one decide for the others."""
    if not isinstance(dataset, datasets.Dataset):
        if not isinstance(dataset, list | None):
            dataset_length(dataset)  # It has the remedies for streams and splits.
        raise NoiseplanError(
            f"train_dataset must be a datasets.Dataset, not {type(dataset).__name__}. For a list of dicts, "
            "pass Dataset.from_list(records)."
        )
    dataset_length(dataset)
    first = _form(dataset[0])
    for column in first.keys() & _REFUSED_COLUMNS:
        raise NoiseplanError(f"train_dataset has the column {column!r}: {_REFUSED_COLUMNS[column]}.")
    if any(_form(record) != first for record in dataset):
        raise NoiseplanError(
            "train_dataset mixes forms of records, such as conversations and plain or missing text, and TRL "
            "would treat them all as it does the first. Convert them to one form."
        )


def _form(record: Mapping[str, Any]) -> dict[str, tuple[bool, bool]]:
    filled = ({key: value} if isinstance(value, list) and value else {} for key, value in record.items())
    forms = ((is_conversational(field), is_conversational_from_value(field)) for field in filled)
    return dict(zip(record, forms, strict=True))
