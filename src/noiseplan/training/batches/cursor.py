"""Where a run stands in its plan, shared by the loader and the optimizer."""

from dataclasses import dataclass

from noiseplan.errors import NoiseplanError
from noiseplan.training.batches.sampler import Sampler


@dataclass(frozen=True)
class Ticket:
    """Names one physical batch that the loader handed out."""

    step: int
    part: int
    is_last: bool
    rows: int
    restores: int
    """How often the sampler, or the size of its parts, had been replaced when it was drawn."""
    unit_sizes: tuple[int, ...] = ()
    """How many consecutive rows each unit of privacy has, if the dataset is `Units`."""

    @property
    def sizes(self) -> tuple[int, ...]:
        """How many rows each record has, where a unit counts as one record. An empty batch has a stand-in."""
        return self.unit_sizes or (1,) * max(1, self.rows)


@dataclass
class Cursor:
    sampler: Sampler
    step: int = 0
    part: int = 0
    restores: int = 0

    def check_due(self, ticket: Ticket | None) -> Ticket:
        if ticket is None:
            raise NoiseplanError(
                "step() needs a new batch from the loader that make_private returned: this one came from "
                "elsewhere or was used already. Call step() once for each batch of that loader."
            )
        if ticket.restores != self.restores or (ticket.step, ticket.part) < (self.step, self.part):
            raise NoiseplanError(
                f"The batch of step {ticket.step} comes from an outdated iterator, and the run is at step "
                f"{self.step}. Start a new `for` loop over the loader."
            )
        if (ticket.step, ticket.part) > (self.step, self.part):
            raise NoiseplanError(
                f"A batch of step {self.step} was skipped, accumulated or fetched ahead. Call step() once "
                "for each batch, empty ones too, before taking the next. To save memory, pass "
                "max_physical_batch_size. A new `for` loop over the loader starts at the missed batch."
            )
        return ticket

    def advance(self, ticket: Ticket) -> None:
        self.step, self.part = (self.step + 1, 0) if ticket.is_last else (self.step, self.part + 1)

    def restore(self, sampler: Sampler, step: int) -> None:
        self.sampler, self.step, self.part = sampler, step, 0
        self.restores += 1
