"""Hands out the batches that the plan's sampler draws."""

import warnings
from collections.abc import Callable, Generator, Iterator
from copy import copy
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from noiseplan.errors import NoiseplanError
from noiseplan.training import host
from noiseplan.training.batches.cursor import Ticket
from noiseplan.training.batches.reading import Errand, Reader
from noiseplan.training.batches.sampler import count_parts
from noiseplan.training.batches.units import units_within
from noiseplan.training.ranks import Ranks
from noiseplan.training.recorder import Recorder
from noiseplan.training.state.saving import RunState

UNSTEPPED = (
    "The last batch had a backward pass but no step() of the optimizer that make_private returned, so it "
    "trained nothing. No other optimizer gets the model's gradients. Under Lightning, return that one from "
    "configure_optimizers."
)


class Absent(NoiseplanError, AttributeError):
    """Says why an attribute is missing, and lets `getattr` with a default go on."""


@dataclass(frozen=True)
class Epoch:
    """Its length counts whole steps, and stays the same while they are taken."""

    _loader: "PlanLoader"
    _steps: range

    def __len__(self) -> int:
        driver = host.current.driver_of(self._loader)
        return driver.length(self._steps) if driver else len(self._steps)

    def __iter__(self) -> Iterator[Any]:
        return self._loader._batches(self._steps)


class PlanLoader:
    """Yields the plan's remaining batches. Each new iterator starts where the optimizer stands."""

    def __init__(
        self,
        reader: Reader,
        run: RunState,
        recorder: Recorder,
        ranks: Ranks,
        max_rows: int | None,
        agree: Callable[[Ranks], None],
    ) -> None:
        progress, cursor = run.progress, run.cursor
        self._run, self._agree = run, agree  # For a host that joins the run to other ranks'.
        self.dataset, self._reader, self._progress = reader.dataset, reader, progress
        self._plan, self._cursor, self._recorder, self._ranks = progress.plan, cursor, recorder, ranks
        sampling = self._plan.sampling
        self._max_rows = max_rows
        self._parts = count_parts(sampling, max_rows, ranks.count)
        records: int = getattr(sampling, "records", cursor.sampler.records)
        self.epoch_steps = records // sampling.batch_size
        self.sample_rate = sampling.batch_size / records
        """The share of the records in a batch, under the name that Opacus's loader gives it."""
        self.loop_steps: int | None = None
        """For code that loops over the loader once an epoch: each loop then ends at a multiple of this."""
        self.source: Any = None
        """The script's own DataLoader, if this one stands in for it."""

    def __len__(self) -> int:
        """The steps that remain, or those of one loop. A step split into physical batches counts once.

        Lightning stops at this length, so it is told the physical batches of its current epoch.
        """
        if driver := host.current.driver_of(self):
            return driver.length(None)
        return self.loop_steps or self._plan.steps - self._cursor.step

    def __iter__(self) -> Iterator[Any]:
        return self._batches()

    def __getstate__(self) -> dict[str, Any]:
        host.current.before_pickling()
        return vars(self) | {"_run": None, "_agree": None}  # They hold the noise.

    def epochs(self) -> Iterator[Epoch]:
        """The plan's remaining steps, cut at each multiple of `records // batch_size`.

        Each epoch has a length and yields batches. The first after a resume, and the last, may be short.

        >>> import noiseplan as npl, torch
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
            yield Epoch(self, range(start, end))

    def split_above(self, max_rows: int) -> None:
        """Sets max_physical_batch_size."""
        max_rows = units_within(max_rows, self.dataset)
        parts = count_parts(self._plan.sampling, max_rows, self._ranks.count)
        if parts != self._parts and self._cursor.part:
            raise NoiseplanError(
                "The physical batches cannot change in the middle of a step. Finish the step first."
            )
        self._cursor.restores += parts != self._parts  # Parts cut the old way would overlap the new ones.
        self._max_rows, self._parts = max_rows, parts

    def _start_step_in_halves(self) -> bool:
        """Drops what a step that ran out of memory has summed. False if its parts can get no smaller."""
        if self._ranks.count > 1 or self._parts >= 2 * self._plan.sampling.batch_size:
            return False
        self._recorder.expect(None)
        self._recorder.clear()
        self._cursor.restore(self._cursor.sampler, self._cursor.step)
        self._parts *= 2
        return True

    @property
    def batch_sampler(self) -> NoReturn:
        # Opacus's BatchMemoryManager and other wrappers read this to build a loader of their own.
        raise Absent(
            "The plan's loader cannot be wrapped or resampled. For smaller batches, pass "
            "max_physical_batch_size to make_private."
        )

    def _next_multiple(self, step: int, period: int) -> int:
        return min((step // period + 1) * period, self._plan.steps)

    def _recut(self) -> None:
        self._parts = count_parts(self._plan.sampling, self._max_rows, self._ranks.count)

    def _loop(self, period: int) -> range:
        """The steps of a loop over the loader itself, with those that were taken before it began."""
        start = min(self._cursor.step, self._plan.steps - 1) // period * period
        return range(start, self._next_multiple(start, period))

    def _batches(self, steps: range | None = None) -> Iterator[Any]:
        """A generator, because whoever takes the first batch may not have made the iterator."""
        if driver := host.current.driver_of(self):
            yield from driver.batches(steps)
        else:
            yield from self._draw(steps or self._loop(self.loop_steps or self._plan.steps))

    def _draw(self, steps: range, *, keeps_stand_in: bool = False) -> Generator[Any, None, None]:
        cursor, recorder = self._cursor, self._recorder
        if cursor.step >= steps.stop:
            warnings.warn(self._why_finished(), stacklevel=3)
            return
        seed = recorder.seed("workers", Ticket(cursor.step, cursor.part, False, 0, 0))
        for ticket, batch, layout in self._reader.read(self._errands(steps.stop), seed):
            if not ticket.rows and not keeps_stand_in:
                batch = recorder.stand_in.emptied(batch)
            recorder.expect(ticket, batch, layout)
            try:
                yield batch
            finally:
                recorder.pause(ticket)
            if recorder.ticket is ticket and recorder.has_gradients:
                warnings.warn(UNSTEPPED, stacklevel=3)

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

    def _errands(self, end: int) -> Iterator[Errand]:
        start, count = copy(self._cursor), self._parts
        for step in range(start.step, end):
            # Evenly, so that a part is empty only if the batch has fewer records than parts.
            parts = np.array_split(self._ranks.share(start.sampler.batch(step), self._plan.sampling), count)
            for part in range(start.part if step == start.step else 0, len(parts)):
                rows, unit_sizes = self._reader.rows_of(parts[part], step)
                ticket = Ticket(step, part, part == len(parts) - 1, len(rows), start.restores, unit_sizes)
                seed = self._recorder.seed("records", ticket)
                stand_in = np.array([seed % start.sampler.records])
                yield Errand(ticket, seed, rows if ticket.rows else stand_in)
