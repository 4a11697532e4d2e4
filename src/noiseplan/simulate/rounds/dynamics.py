"""Federated rounds on public clients, as a dynamics."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from noiseplan.geometry.whitening import Whitening
from noiseplan.gradients.clipping import clipped_sum
from noiseplan.gradients.factors import Dense
from noiseplan.privacy.sampling import Sampling
from noiseplan.simulate.adjoint import State
from noiseplan.simulate.descent import Descent, summed
from noiseplan.simulate.randomness import seed_globally
from noiseplan.simulate.rounds.client_gradients import ClientGradients
from noiseplan.simulate.rounds.clients import Clients, Indices
from noiseplan.simulate.rounds.local_training import LocalOptimizer, LocalSchedule
from noiseplan.training.rounds.moving_clip import SMALLEST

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
    clip_quantile: float | None = None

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
        """With a `clip_quantile`, a last column holds the round's clip."""
        return self._query(None, self.parameters(state), step)[0]

    def whitened_query(self, whitening: Whitening, state: State, step: int) -> tuple[Tensor, Tensor]:
        return self._query(whitening, self.parameters(state), step)

    def update(self, state: State, release: Tensor, step: int) -> State:
        if self.clip_quantile:
            release = release[:, :-1] * release[:, -1:]
        return super().update(state, release, step)

    def _query(self, whitening: Whitening | None, point: Tensor, step: int) -> tuple[Tensor, Tensor]:
        present, replies = self.cohort(step)
        moments = point.new_zeros(len(point), whitening.entries(step) if whitening else 0)
        if not replies:
            return point.new_zeros(len(point), point.shape[1] + bool(self.clip_quantile)), moments
        rows, size = self.local_rows(present, step), self.piece_size
        pieces = [
            partial(self._deltas, rows[first : first + size], self._seed + step + first * self.steps)
            for first in range(0, len(rows), size)
        ]
        # A quantile needs the whole cohort's norms, so several pieces train twice, at first unmeasured.
        trained = (self._whitened(whitening, each(point), moments[:, :0]) for each in pieces)
        clips = self._clips(trained) if pieces[1:] else None

        def clipped(piece: Callable[[Tensor], Tensor], point: Tensor) -> Tensor:
            nonlocal clips
            deltas = self._whitened(whitening, piece(point), moments)
            clips = self._clips([deltas]) if clips is None else clips
            return clipped_sum([Dense(deltas / clips[..., None])], 1.0, smooth=False)

        scale = replies / len(rows)
        total = summed([partial(clipped, each) for each in pieces], point) * -scale  # The server descends.
        assert clips is not None
        return torch.cat([total, clips], 1) if self.clip_quantile else total, moments * scale

    def _deltas(self, rows: Sequence[Indices], seed: int, point: Tensor) -> Tensor:
        seed_globally(self._device, seed)  # For dropout.
        return self.optimizer.deltas(self.gradients, point, self.clients.data.training, rows)

    def _whitened(self, whitening: Whitening | None, deltas: Tensor, moments: Tensor) -> Tensor:
        least = SMALLEST if self.clip_quantile else self.clip
        return whitening.prepared(deltas, self.network.sizes, least, moments) if whitening else deltas

    @torch.no_grad()
    def _clips(self, pieces: Iterable[Tensor]) -> Tensor:
        """For each path. A moving clip is the cohort's exact quantile here, which the real one follows."""
        if not self.clip_quantile:
            return self.groups[0].parameters[0].new_full((1, 1), self.clip)
        norms = torch.cat([torch.linalg.vector_norm(deltas, dim=2) for deltas in pieces], 1)
        return norms.quantile(self.clip_quantile, 1, keepdim=True).clamp(min=SMALLEST)

    def _generator(self, use: int, index: int) -> np.random.Generator:
        return np.random.default_rng((self._seed, use, index))
