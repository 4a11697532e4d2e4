"""What holds in the user's process from the moment that a batch is handed out until its step."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from noiseplan.errors import NoiseplanError
from noiseplan.integrations._randomness import Randomness
from noiseplan.integrations.opacus._cursor import Ticket
from noiseplan.integrations.opacus._divisors import Divisors
from noiseplan.integrations.opacus._draws import GENERATORS
from noiseplan.integrations.opacus._watch import Watch
from noiseplan.privacy.plan import Plan


class Scope:
    """The global generators draw from the run's secret, and operations on the batch are watched."""

    def __init__(
        self, plan: Plan, randomness: Randomness, rank: int, usual_rows: int, parameters: Iterable[Tensor]
    ) -> None:
        self._plan, self._randomness, self._rank, self._usual_rows = plan, randomness, rank, usual_rows
        self._parameters = list(parameters)
        self._ticket: Ticket | None = None
        self._passes = 0
        self._is_open = False
        self._constants: set[float] = set()
        self.watch: Watch | None = None

    def seed(self, purpose: str, ticket: Ticket) -> int:
        """Fresh for each physical batch and rank."""
        return self._randomness.seed(f"{purpose}, part {ticket.part}, rank {self._rank}", ticket.step)

    def open(
        self, ticket: Ticket, batch: Iterable[Tensor], anchor: Tensor, report: Callable[[str], None]
    ) -> None:
        self.finish()
        self._ticket, self._passes, self._is_open = ticket, 0, True
        if ticket.rows:
            divisors = Divisors(ticket.rows, report, self._constants)
            self.watch = Watch(self._plan, divisors, self._usual_rows, anchor)
        self._enter("loop", ticket, batch)

    def enter_model(self, inputs: Iterable[Tensor]) -> None:
        """Seeds again, since the loop may have called manual_seed."""
        if self._ticket is None:
            return
        if torch._C._current_graph_task_id() == -1:
            self._passes += 1
        elif self._passes > 1:  # Gradient checkpointing runs a pass again, and needs its draws again.
            raise NoiseplanError("Checkpoint the model's blocks, not several passes of the whole model.")
        self._enter(f"pass {self._passes}", self._ticket, inputs)

    def leave_model(self) -> None:
        if not self._is_open:
            GENERATORS.give_back(self)

    def close(self, ticket: Ticket | None = None) -> None:
        """Gives the process back as it was. The batch may still be trained on: `enter_model` takes it up."""
        if ticket is None or ticket is self._ticket:
            self._is_open = False
            GENERATORS.give_back(self)
            if self.watch:
                self.watch.stop()

    def finish(self) -> None:
        self.close()
        self._ticket = self.watch = None

    def _enter(self, purpose: str, ticket: Ticket, tensors: Iterable[Tensor]) -> None:
        GENERATORS.take(self, self.seed(purpose, ticket), {p.device for p in self._parameters})
        if self.watch:
            self.watch.divisors.lineages.mark_batch(tensors)
            self.watch.start()
