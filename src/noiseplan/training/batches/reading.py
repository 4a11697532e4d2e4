"""Reads and collates the records that the loader asks for, here or in DataLoader's workers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.sampling.base import Indices
from noiseplan.training.batches.collation import Collate, Collator, Layout, stacked_layout
from noiseplan.training.batches.cursor import Ticket
from noiseplan.training.batches.units import Units, records_in
from noiseplan.training.noise.draws import drawing_from
from noiseplan.training.noise.randomness import Randomness


@dataclass(frozen=True)
class Errand:
    """The records to read for one physical batch, and the seed for whatever reading them draws."""

    ticket: Ticket
    seed: int
    indices: Indices


class Reader:
    """`options` are DataLoader's. A ticket travels with its batch, so no prefetching can part the two."""

    def __init__(
        self,
        dataset: Any,
        collate_fn: Collate | None,
        model: nn.Module,
        randomness: Randomness,
        **options: Any,
    ) -> None:
        if options["timeout"] and not options["num_workers"]:
            raise NoiseplanError("timeout is a limit on workers. Pass num_workers too, or leave it out.")
        self.dataset, self._randomness, self._errands = dataset, randomness, _Errands()
        records = records_in(dataset)
        is_plain = type(records) is TensorDataset and collate_fn is None
        collator = None if collate_fn in (None, default_collate) else Collator.of(collate_fn, model)
        self._batches = _Slices(records) if is_plain else _Batches(records, collator)
        self._loader = self._data_loader(**options)
        if is_plain:  # Indexing it takes less time than handing a batch between processes.
            self._loader = self._data_loader(pin_memory=options["pin_memory"])

    def rows_of(self, drawn: Indices, step: int) -> tuple[Indices, tuple[int, ...]]:
        """The records to read for what the sampler drew, and each unit's count of them."""
        is_grouped = isinstance(self.dataset, Units)
        return self.dataset._rows(drawn, self._randomness, step) if is_grouped else (drawn, ())

    def read(self, errands: Iterator[Errand], seed: int) -> Iterator[tuple[Ticket, Any, Layout]]:
        """`seed` is for the workers: some datasets seed generators of their own from a worker's."""
        if not self._loader.num_workers and not self._loader.pin_memory:
            return map(self._batches.__getitem__, errands)
        self._errands.waiting = errands
        self._loader.generator = torch.Generator("cpu").manual_seed(seed % 2**63)
        with torch.device("cpu"):  # DataLoader draws that seed on the default device
            return iter(self._loader)

    def _data_loader(self, **options: Any) -> DataLoader[Any]:
        try:
            return DataLoader(self._batches, None, sampler=self._errands, collate_fn=_unchanged, **options)
        except (TypeError, ValueError) as error:
            raise NoiseplanError(f"DataLoader refuses these options: {error}") from error


class _Errands:
    """The sampler. Persistent workers belong to one DataLoader, so each loop puts its errands here."""

    waiting: Iterator[Errand]

    def __iter__(self) -> Iterator[Errand]:
        return self.waiting


@dataclass(frozen=True)
class _Slices(Dataset[Any]):
    dataset: Any

    def __getitem__(self, errand: Errand) -> tuple[Ticket, Any, Layout]:
        index = torch.from_numpy(errand.indices)
        batch = [x.index_select(0, index.to(x.device)) for x in self.dataset.tensors]
        return errand.ticket, batch, stacked_layout(batch, errand.ticket.sizes)


@dataclass(frozen=True)
class _Batches(Dataset[Any]):
    """Reads and collates a batch under a seed of its own, so it is the same in any worker or in none."""

    dataset: Any
    collator: Collator | None

    def __getitem__(self, errand: Errand) -> tuple[Ticket, Any, Layout]:
        ticket, ends = errand.ticket, np.cumsum(errand.ticket.sizes).tolist()
        places = [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]
        with drawing_from(errand.seed):
            rows = self._read(errand.indices)
            if self.collator is None:
                return ticket, (batch := default_collate(rows)), stacked_layout(batch, ticket.sizes)
            is_listed = type(rows) is list and len(rows) == len(errand.indices)  # It may be a batch already.
            by_record = [rows[own] if is_listed else self._read(errand.indices[own]) for own in places]
            return ticket, *self.collator(rows, by_record)

    def _read(self, indices: Indices) -> Any:
        read_many = getattr(self.dataset, "__getitems__", None)
        return read_many(indices.tolist()) if read_many else [self.dataset[i] for i in indices.tolist()]


def _unchanged(batch: Any) -> Any:
    return batch
