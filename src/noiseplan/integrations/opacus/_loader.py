"""Hands out the batches that the plan's sampler draws."""

import warnings
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus._cursor import Cursor, Ticket
from noiseplan.integrations.opacus._ranks import Ranks
from noiseplan.integrations.opacus._reading import Reader, Request
from noiseplan.integrations.opacus._recorder import Recorder
from noiseplan.privacy.plan import Plan


class Absent(NoiseplanError, AttributeError):
    """Says why an attribute is missing, and lets `getattr` with a default go on."""


@dataclass(frozen=True)
class Epoch:
    """Its length counts whole steps, and stays the same while they are taken."""

    _batches: Callable[[], Iterator[Any]]
    _steps: int

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Any]:
        return self._batches()


class PlanLoader:
    """Yields the plan's remaining batches. Each new iterator starts where the optimizer stands."""

    def __init__(
        self,
        reader: Reader,
        plan: Plan,
        cursor: Cursor,
        recorder: Recorder,
        ranks: Ranks,
        max_rows: int | None,
    ) -> None:
        self.dataset, self._reader, self._max_rows = reader.dataset, reader, max_rows
        self._plan, self._cursor, self._recorder, self._ranks = plan, cursor, recorder, ranks
        sampling = plan.sampling
        self.epoch_steps: int = getattr(sampling, "records", cursor.sampler.records) // sampling.batch_size
        self.loop_steps: int | None = None
        """For code that loops over the loader once an epoch: each loop then ends at a multiple of this."""

    def __len__(self) -> int:
        """The steps that remain, or those of one loop. A step split into physical batches counts once."""
        return self.loop_steps or self._plan.steps - self._cursor.step

    def __iter__(self) -> Iterator[Any]:
        return self._batches()

    def epochs(self) -> Iterator[Epoch]:
        """The plan's remaining steps, cut at each multiple of `records // batch_size`.

        Each epoch has a length and yields batches. The first after a resume, and the last, may be short.

        >>> import noiseplan as npl
        >>> from noiseplan.integrations.opacus import make_private
        >>> plan = npl.design(npl.Linear([0] * 4 + [1]), npl.Budget(rho=1), "uniform")
        >>> plan = plan.recalibrated(npl.FixedOrder(batch_size=2, records=4))
        >>> model = torch.nn.Linear(1, 1)
        >>> _, _, loader = make_private(plan, model, torch.optim.SGD(model.parameters()), torch.ones(4, 1))
        >>> [len(epoch) for epoch in loader.epochs()]
        [2, 2, 1]
        """
        end = 0
        while (start := max(end, self._cursor.step)) < self._plan.steps:
            end = self._next_multiple(start, self.epoch_steps)
            yield Epoch(partial(self._batches, end), end - start)

    def split_above(self, max_rows: int) -> None:
        """Sets max_physical_batch_size."""
        if max_rows == self._max_rows:
            return
        if self._cursor.part:
            raise NoiseplanError(
                "max_physical_batch_size cannot change between the physical batches of one step. Finish the "
                "step first."
            )
        self._max_rows = max_rows
        self._cursor.restores += 1  # Parts that were cut the old way would overlap the new ones.

    @property
    def batch_sampler(self) -> NoReturn:
        # Opacus's BatchMemoryManager and other wrappers read this to build a loader of their own.
        raise Absent(
            "The plan's loader cannot be wrapped or resampled. For smaller batches, pass "
            "max_physical_batch_size to make_private."
        )

    def _next_multiple(self, step: int, period: int) -> int:
        return min((step // period + 1) * period, self._plan.steps)

    def _batches(self, end: int | None = None) -> Iterator[Any]:
        cursor, scope = self._cursor, self._recorder.scope
        end = end or self._next_multiple(cursor.step, self.loop_steps or self._plan.steps)
        if cursor.step >= end:
            warnings.warn(self._why_finished(), stacklevel=2)
            return
        seed = scope.seed("workers", Ticket(cursor.step, cursor.part, False, 0, 0))
        for ticket, batch in self._reader.read(self._requests(end), seed):
            batch = batch if ticket.rows else self._recorder.stand_in.emptied(batch)
            self._recorder.expect(ticket, batch)
            try:
                yield batch
            finally:
                scope.close(ticket)

    def _why_finished(self) -> str:
        steps = self._plan.steps
        if self._cursor.step < steps:
            return "This loop trains nothing: its epoch is over. Take the next one from loader.epochs()."
        remedy = (
            f"The plan has {-(-steps // self.loop_steps):,} epochs: loop over as many."
            if self.loop_steps
            else "One loop over the loader runs the whole plan. For epochs, write "
            "`for epoch in loader.epochs(): for batch in epoch:`."
        )
        return f"This loop trains nothing: all {steps:,} steps of the plan are taken. {remedy}"

    def _requests(self, end: int) -> Iterator[Request]:
        start, max_rows = copy(self._cursor), self._max_rows
        for step in range(start.step, end):
            indices = self._ranks.share(start.sampler.batch(step), self._plan.sampling)
            parts = [indices]
            if max_rows and len(indices) > max_rows:
                parts = np.array_split(indices, -(-len(indices) // max_rows))
            for part in range(start.part if step == start.step else 0, len(parts)):
                ticket = Ticket(step, part, part == len(parts) - 1, len(parts[part]), start.restores)
                seed = self._recorder.scope.seed("records", ticket)
                stand_in = np.array([seed % start.sampler.records])
                yield Request(ticket, seed, parts[part] if ticket.rows else stand_in)
