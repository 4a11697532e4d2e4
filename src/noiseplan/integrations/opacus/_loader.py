"""Loads the batches that the plan's sampler draws."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus._cursor import Cursor, Ticket
from noiseplan.integrations.opacus._draws import drawing_from
from noiseplan.integrations.opacus._ranks import Ranks
from noiseplan.integrations.opacus._recorder import Recorder
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling.base import Indices


class PlanLoader:
    """Yields the plan's remaining batches. Each new iterator starts where the optimizer stands."""

    def __init__(
        self,
        dataset: Dataset[Any],
        plan: Plan,
        cursor: Cursor,
        recorder: Recorder,
        ranks: Ranks,
        max_rows: int | None,
        collate_fn: Callable[[list[Any]], Any] | None,
        num_workers: int,
    ) -> None:
        self.dataset = dataset
        self._plan, self._cursor, self._recorder, self._ranks = plan, cursor, recorder, ranks
        self._max_rows, self._collate_fn, self._num_workers = max_rows, collate_fn, num_workers

    def __len__(self) -> int:
        """The steps that remain. A step split into physical batches counts once."""
        return self._plan.steps - self._cursor.step

    def __iter__(self) -> Iterator[Any]:
        for ticket, batch in self._load():
            self._recorder.expect(ticket, batch)
            try:
                yield batch
            finally:
                self._recorder.scope.close(ticket)

    @property
    def batch_sampler(self) -> NoReturn:
        # Opacus's BatchMemoryManager and other wrappers read this to build a loader of their own.
        raise NoiseplanError(
            "The plan's loader cannot be wrapped or resampled. For smaller batches, pass "
            "max_physical_batch_size to make_private."
        )

    def _draw(self) -> Iterator[tuple[Ticket, Indices]]:
        start = copy(self._cursor)
        for step in range(start.step, self._plan.steps):
            indices = self._ranks.share(start.sampler.batch(step), self._plan.sampling)
            parts = [indices]
            if self._max_rows and len(indices) > self._max_rows:
                parts = np.array_split(indices, -(-len(indices) // self._max_rows))
            for part in range(start.part if step == start.step else 0, len(parts)):
                rows = parts[part]
                yield Ticket(step, part, part == len(parts) - 1, len(rows), start.restores), rows

    def _load(self) -> Iterator[tuple[Ticket, Any]]:
        if type(self.dataset) is TensorDataset and self._collate_fn is None:
            fields = self.dataset.tensors
            for ticket, indices in self._draw():
                index = torch.from_numpy(indices)
                yield ticket, [field.index_select(0, index.to(field.device)) for field in fields]
            return

        tickets: deque[Ticket] = deque()

        def requests() -> Iterator[tuple[int, list[int]]]:
            for ticket, indices in self._draw():
                tickets.append(ticket)
                # Nothing can be collated from no records, so an empty batch borrows its form from one.
                yield self._recorder.scope.seed("records", ticket), indices.tolist() or [0]

        for batch in self._read(requests()):
            ticket = tickets.popleft()
            yield ticket, batch if ticket.rows else _emptied(batch)

    def _read(self, requests: Iterator[tuple[int, list[int]]]) -> Iterator[Any]:
        batches = _Batches(self.dataset, self._collate_fn or default_collate)
        if not self._num_workers:
            return map(batches.__getitem__, requests)
        # Some datasets seed generators of their own from the worker's seed.
        here = Ticket(self._cursor.step, self._cursor.part, False, 0, 0)
        generator = torch.Generator("cpu").manual_seed(self._recorder.scope.seed("workers", here) % 2**63)
        options: dict[str, Any] = {"batch_size": None, "collate_fn": _unchanged, "generator": generator}
        with torch.device("cpu"):  # DataLoader draws that seed on the default device
            return iter(DataLoader(batches, sampler=requests, num_workers=self._num_workers, **options))


@dataclass(frozen=True)
class _Batches(Dataset[Any]):
    """Reads and collates a batch under a seed of its own, so it is the same in any worker or in none."""

    dataset: Any
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, request: tuple[int, list[int]]) -> Any:
        seed, indices = request
        with drawing_from(seed):
            read_many = getattr(self.dataset, "__getitems__", None)
            return self.collate(read_many(indices) if read_many else [self.dataset[i] for i in indices])


def _unchanged(batch: Any) -> Any:
    return batch


def _emptied(batch: Any) -> Any:
    """A collated batch of one record, without the record."""
    if isinstance(batch, torch.Tensor | np.ndarray) and batch.ndim:
        return batch[:0]
    if isinstance(batch, Mapping):
        return type(batch)({key: _emptied(value) for key, value in batch.items()})  # type: ignore[call-arg]
    if isinstance(batch, list | tuple):
        fields = [_emptied(field) for field in batch if not isinstance(field, str | bytes | int | float)]
        return type(batch)(*fields) if hasattr(batch, "_fields") else type(batch)(fields)
    raise NoiseplanError(
        f"A batch that holds a {type(batch).__name__} cannot be empty, and Poisson sampling can draw no "
        "records. Let collate_fn return tensors or arrays with a row for each record, in dicts or tuples."
    )
