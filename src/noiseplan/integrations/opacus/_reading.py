"""Reads and collates the records that the loader asks for, here or in DataLoader's workers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from noiseplan.errors import NoiseplanError
from noiseplan.integrations._randomness import Randomness
from noiseplan.integrations._units import Units, records_in
from noiseplan.integrations.opacus._cursor import Ticket
from noiseplan.integrations.opacus._draws import drawing_from
from noiseplan.integrations.opacus._order import collated_in_order
from noiseplan.privacy import checks
from noiseplan.privacy.sampling.base import Indices

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Request:
    ticket: Ticket
    seed: int
    indices: Indices


class Reader:
    """`options` are DataLoader's. A ticket travels with its batch, so no prefetching can part the two."""

    def __init__(
        self, dataset: Any, collate_fn: Collate | None, randomness: Randomness, **options: Any
    ) -> None:
        checks.count("num_workers", options["num_workers"], least=0)
        if options["prefetch_factor"] is not None:
            checks.count("prefetch_factor", options["prefetch_factor"])
        if options["timeout"] and not options["num_workers"]:
            raise NoiseplanError("timeout is a limit on workers. Pass num_workers too, or leave it out.")
        self.dataset, self._randomness, self._requests = dataset, randomness, _Requests()
        records = records_in(dataset)
        is_plain = type(records) is TensorDataset and collate_fn is None
        self._batches = _Slices(records) if is_plain else _Batches(records, collate_fn or default_collate)
        self._loader = self._data_loader(**options)
        if is_plain:  # Indexing it takes less time than handing a batch between processes.
            self._loader = self._data_loader(pin_memory=options["pin_memory"])

    def rows_of(self, drawn: Indices, step: int) -> tuple[Indices, tuple[int, ...]]:
        """The records to read for what the sampler drew, and each unit's count of them."""
        is_grouped = isinstance(self.dataset, Units)
        return self.dataset._rows(drawn, self._randomness, step) if is_grouped else (drawn, ())

    def read(self, requests: Iterator[Request], seed: int) -> Iterator[tuple[Ticket, Any]]:
        """`seed` is for the workers: some datasets seed generators of their own from a worker's."""
        if not self._loader.num_workers and not self._loader.pin_memory:
            return map(self._batches.__getitem__, requests)
        self._requests.waiting = requests
        self._loader.generator = torch.Generator("cpu").manual_seed(seed % 2**63)
        with torch.device("cpu"):  # DataLoader draws that seed on the default device
            return iter(self._loader)

    def _data_loader(self, **options: Any) -> DataLoader[Any]:
        try:
            return DataLoader(self._batches, None, sampler=self._requests, collate_fn=_unchanged, **options)
        except (TypeError, ValueError) as error:
            raise NoiseplanError(f"DataLoader refuses these options: {error}") from error


class _Requests:
    """The sampler. Persistent workers belong to one DataLoader, so each loop puts its requests here."""

    waiting: Iterator[Request]

    def __iter__(self) -> Iterator[Request]:
        return self.waiting


@dataclass(frozen=True)
class _Slices(Dataset[Any]):
    dataset: Any

    def __getitem__(self, request: Request) -> tuple[Ticket, Any]:
        index = torch.from_numpy(request.indices)
        return request.ticket, [x.index_select(0, index.to(x.device)) for x in self.dataset.tensors]


@dataclass(frozen=True)
class _Batches(Dataset[Any]):
    """Reads and collates a batch under a seed of its own, so it is the same in any worker or in none."""

    dataset: Any
    collate: Collate

    def __getitem__(self, request: Request) -> tuple[Ticket, Any]:
        indices, read_many = request.indices.tolist(), getattr(self.dataset, "__getitems__", None)
        with drawing_from(request.seed):
            records = read_many(indices) if read_many else [self.dataset[i] for i in indices]
            if request.ticket.is_grouped and self.collate is not default_collate:
                return request.ticket, collated_in_order(self.collate, records)
            return request.ticket, self.collate(records)


def _unchanged(batch: Any) -> Any:
    return batch
