"""Federated rounds on public clients, as a dynamics."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from noiseplan.gradients.clipping import clipped_sum
from noiseplan.gradients.factors import Dense, Gradients
from noiseplan.gradients.geometry.shaper import Shaper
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
        point = self.parameters(state)
        pieces, weights = self._pieces(step, point)
        sums = [partial(self._clipped_sum, *piece) for piece in pieces]
        return summed(sums, point) * weights if sums else point.new_zeros(len(point), len(weights))

    def shaped_query(self, shaper: Shaper, state: State, step: int) -> tuple[Tensor, Tensor]:
        point = self.parameters(state)
        pieces, weights = self._pieces(step, point)
        sums, moments = point.new_zeros(len(point), len(weights)), point.new_zeros(())
        for piece in pieces:
            deltas = self._deltas(*piece, point).split(self.gradients.network.sizes, 2)
            parts: dict[int, Gradients] = dict(enumerate(map(Dense, deltas)))
            sums += self._clipped(shaper.whiten_flat(parts))
            if shaper.geometry.share(step):
                squares = [part.squared_norms() for part in parts.values()]
                moments = moments + shaper.moments(
                    parts, squares, SMALLEST if self.clip_quantile else self.clip
                )
        return sums * weights, moments * -weights[0]

    def update(self, state: State, release: Tensor, step: int) -> State:
        return super().update(
            state, release[:, :-1] * release[:, -1:] if self.clip_quantile else release, step
        )

    def _pieces(self, step: int, point: Tensor) -> tuple[list[tuple[list[Indices], int]], Tensor]:
        """The clients that train at once, with their seeds, and a factor on each column of their sum."""
        present, replies = self.cohort(step)
        rows, size = self.local_rows(present, step), self.piece_size
        firsts, count = range(0, len(rows), size), max(1, len(rows))
        # Negated, as the server descends. The clip is a mean.
        weights = point.new_full(point.shape[1:], -replies / count)
        if self.clip_quantile:
            weights = torch.cat([weights, point.new_tensor([1 / count])])
        pieces = [(rows[first : first + size], self._seed + step + first * self.steps) for first in firsts]
        return pieces, weights

    def _clipped_sum(self, rows: Sequence[Indices], seed: int, point: Tensor) -> Tensor:
        return self._clipped(self._deltas(rows, seed, point))

    def _deltas(self, rows: Sequence[Indices], seed: int, point: Tensor) -> Tensor:
        if self.gradients.has_dropout:
            seed_globally(self._device, seed)
        return self.optimizer.deltas(self.gradients, point, self.clients.data.training, rows)

    def _clipped(self, deltas: Tensor) -> Tensor:
        """Their sum in clips. A moving clip is the exact quantile here, which the real one only follows."""
        if not self.clip_quantile:
            return clipped_sum([Dense(deltas)], self.clip, smooth=False) / self.clip
        norms = Dense(deltas).squared_norms().clamp(min=SMALLEST**2).sqrt()
        clips = norms.quantile(self.clip_quantile, 1, keepdim=True)
        total = clipped_sum([Dense(deltas / clips[..., None])], 1.0, smooth=False)
        return torch.cat([total, clips * deltas.shape[1]], 1)

    def _generator(self, use: int, index: int) -> np.random.Generator:
        return np.random.default_rng((self._seed, use, index))
