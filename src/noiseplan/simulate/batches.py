"""Public records held as tensors, and their split into design, objective and selection parts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import TensorDataset, default_collate

from noiseplan.arguments import is_one_value
from noiseplan.errors import NoiseplanError, explained

Batch = Any
"""A pair (inputs, targets): tensors, or dicts and tuples of tensors, whose first axis is the record."""
Read = Callable[[list[int]], Batch]
"""From the numbers of some records to their batch."""

MIN_RECORDS = 20
MAX_RECORDS = 100_000
HELD_OUT_SHARE = 0.15
MAX_HELD_OUT = 2_000
SIZED_AT_ONCE = 256
UNSTACKABLE = (
    "The public records cannot be stacked into a batch ({}). Give them all one structure and shape, or give "
    "the Recipe a collate_fn that pads them."
)
NOT_A_PAIR = (
    "Each public record must be a pair (inputs, target) of numbers or tensors or, for a Recipe, a dict of "
    "them. Put several inputs in one tuple or dict, and tokenise text first."
)


@dataclass(frozen=True)
class Collated:
    """A dataset that makes its own batches. A record's bytes in one depend on how far the others pad it."""

    count: int
    batch: Read
    record_bytes: Callable[[list[int]], int]

    def __len__(self) -> int:
        return self.count

    def fitting(self, rows: list[int], memory: int) -> list[int]:
        """The first rows, as many as fit in one batch."""
        for start in range(0, len(rows), SIZED_AT_ONCE):
            if start < len(rows):
                most = memory // max(1, self.record_bytes(rows[start : start + SIZED_AT_ONCE]))
                rows = rows[: max(MIN_RECORDS, start, most)]
        return rows


def records_in(batch: Batch) -> int:
    return len(batch[1] if isinstance(batch[1], Tensor) else tree_leaves(batch)[0])


def take(batch: Batch, rows: Tensor | slice | None) -> Batch:
    inputs, targets = batch
    if isinstance(rows, Tensor):
        if isinstance(inputs, Tensor) and isinstance(targets, Tensor):  # Spares a tree walk at each step.
            return inputs.index_select(0, rows), targets.index_select(0, rows)
        return tree_map(lambda values: values.index_select(0, rows), batch)
    return tree_map(lambda values: values[rows].contiguous(), batch)  # A model may call `view`.


def pieces(batch: Batch, size: int) -> list[Batch]:
    if records_in(batch) <= size:
        return [batch]
    return [take(batch, slice(start, start + size)) for start in range(0, records_in(batch), size)]


@dataclass(frozen=True)
class PublicData:
    """Disjoint parts: simulated runs train on one, plans are fitted to the next, and judged on the last."""

    training: Batch
    objective: Batch
    selection: Batch

    def whole(self) -> Batch:
        """A copy of all three parts, training first."""
        return tree_map(lambda *parts: torch.cat(parts), self.training, self.objective, self.selection)

    @classmethod
    def read(cls, dataset: Any, seed: int, device: torch.device, memory: int) -> "PublicData":
        rows = random_rows(dataset, seed, memory)
        records = finite_batch(dataset, rows, device)
        held = min(MAX_HELD_OUT, round(HELD_OUT_SHARE * len(rows)))
        parts = slice(2 * held, None), slice(held), slice(held, 2 * held)
        return cls(*(take(records, part) for part in parts))


def random_rows(dataset: Any, seed: int, memory: int) -> list[int]:
    """As many as a design holds."""
    rows = np.random.default_rng(seed).permutation(len(dataset))[:MAX_RECORDS].tolist()
    if isinstance(dataset, Collated):
        return dataset.fitting(rows, memory)
    return rows[: most_records(dataset, memory)]


def most_records(dataset: Any, memory: int) -> int:
    record_bytes = sum(values.nbytes for values in tree_leaves(collate(dataset, [0])))
    return min(MAX_RECORDS, max(MIN_RECORDS, memory // record_bytes))


def finite_batch(dataset: Any, rows: list[int], device: torch.device) -> Batch:
    records = collate(dataset, rows, device)
    if (bad := first_non_finite(records)) is not None:
        raise NoiseplanError(f"Public record {rows[bad]} holds NaN or infinity. Remove or repair it.")
    return records


def first_non_finite(records: Batch) -> int | None:
    bad = (values for values in tree_leaves(records) if not values.isfinite().all())
    return next((int((~values.isfinite()).nonzero()[0, 0]) for values in bad), None)


def is_indexable(dataset: Any) -> bool:
    return hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not is_one_value(dataset)


def check_dataset(dataset: Any) -> None:
    if not is_indexable(dataset):
        raise NoiseplanError(
            f"public_data is a {type(dataset).__name__}. Pass a Dataset that has a length and can be indexed "
            "(for a DataLoader, its .dataset), or None to design from the optimizer alone."
        )
    if len(dataset) < MIN_RECORDS:
        raise NoiseplanError(
            f"public_data has {len(dataset)} records, and a design needs at least {MIN_RECORDS} so that some "
            "can be held out. Add records, or pass None to design from the optimizer alone."
        )


def collate(dataset: Any, rows: list[int], device: torch.device | str = "cpu") -> Batch:
    with explained(UNSTACKABLE):
        if isinstance(dataset, Collated):
            batch = dataset.batch(rows)
        elif type(dataset) is TensorDataset:
            batch = dataset[rows]
        else:
            batch = default_collate([dataset[row] for row in rows])
    is_pair = isinstance(batch, tuple | list) and len(batch) == 2
    if not is_pair or not all(isinstance(values, Tensor) for values in tree_leaves(batch)):
        raise NoiseplanError(NOT_A_PAIR)
    return tree_map(lambda values: values.detach().to(device), tuple(batch))
