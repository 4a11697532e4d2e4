"""Federated rounds on public clients, as a dynamics."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from noiseplan.gradients.clipping import clipped_sum
from noiseplan.gradients.factors import Dense
from noiseplan.privacy.sampling import Sampling
from noiseplan.simulate.adjoint import State
from noiseplan.simulate.descent import Descent, summed
from noiseplan.simulate.randomness import seed_globally
from noiseplan.simulate.rounds.client_gradients import ClientGradients
from noiseplan.simulate.rounds.clients import Clients, Indices
from noiseplan.simulate.rounds.local_training import LocalOptimizer, LocalSchedule

_ORDER, _ATTENDANCE, _LOCAL_BATCHES = range(3)


@dataclass(frozen=True)
class Rounds(Descent):
    gradients: ClientGradients
    clients: Clients
    optimizer: LocalOptimizer
    schedule: LocalSchedule
    sampling: Sampling
    dropout: float
    design_cohort: int
    """The most public clients that stand in for a cohort."""
    piece_size: int
    """How many clients train at once."""

    def cohort(self, step: int) -> tuple[Indices, int]:
        """The public clients that train, largest first, and how many private replies they stand for."""
        sampling, sizes = self.sampling, self.clients.sizes
        turn = step % sampling.period() if sampling.repeats_batches else step
        lap, position = divmod(turn, len(sizes) // self.design_cohort)
        order = self._generator(_ORDER, lap).permutation(len(sizes))
        invited = order[position * self.design_cohort :][: self.design_cohort]
        attendance = self._generator(_ATTENDANCE, step)
        asked, chance = sampling.size_law()
        replies = int(attendance.binomial(asked, chance * (1 - self.dropout)))
        present = attendance.permutation(invited)[:replies]
        return present[np.argsort(-sizes[present], kind="stable")], replies

    def local_rows(self, present: Indices, step: int) -> list[Indices]:
        generator = self._generator(_LOCAL_BATCHES, step)
        spans = zip(self.clients.starts[present].tolist(), self.clients.sizes[present].tolist(), strict=True)
        return [self.schedule.rows(start, size, generator) for start, size in spans]

    def query(self, state: State, step: int) -> Tensor:
        point, (present, replies) = self.parameters(state), self.cohort(step)
        if not replies:
            return torch.zeros_like(point)
        rows, size = self.local_rows(present, step), self.piece_size
        sums = [
            partial(self._clipped_sum, rows[first : first + size], self._seed + step + first * self.steps)
            for first in range(0, len(rows), size)
        ]
        return summed(sums, point) * (-replies / len(rows) / self.clip)  # Negated, as the server descends.

    def _clipped_sum(self, rows: Sequence[Indices], seed: int, point: Tensor) -> Tensor:
        if self.gradients.has_dropout:
            seed_globally(self._device, seed)
        deltas = self.optimizer.deltas(self.gradients, point, self.clients.data.training, rows)
        return clipped_sum([Dense(deltas)], self.clip, smooth=False)

    def _generator(self, use: int, index: int) -> np.random.Generator:
        return np.random.default_rng((self._seed, use, index))
