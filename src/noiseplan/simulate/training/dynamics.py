"""Clipped training on public records, as a dynamics."""

from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from noiseplan.geometry.whitening import Whitening
from noiseplan.gradients.clipping import clipped_sum
from noiseplan.gradients.factors import Gradients
from noiseplan.simulate.adjoint import State
from noiseplan.simulate.batches import Batch, pieces, records_in, take
from noiseplan.simulate.descent import Descent, summed
from noiseplan.simulate.network.isolated import Isolated
from noiseplan.simulate.randomness import seed_globally
from noiseplan.simulate.training.perceptron import Perceptron
from noiseplan.simulate.training.tracing import Traced


@dataclass(frozen=True)
class Training(Descent):
    gradients: Isolated | Traced | Perceptron
    records: Batch
    smooth_clip: bool
    design_batch: int
    """How many public records stand in for a batch."""
    piece_size: int
    """How many records pass through the network at once."""

    def batch(self, step: int) -> Batch:
        count = records_in(self.records)
        if self.design_batch >= count:
            return self.records
        epoch, position = divmod(step, count // self.design_batch)
        rows = _shuffled(count, self._seed, epoch, self._device)
        return take(self.records, rows.narrow(0, position * self.design_batch, self.design_batch))

    def pieces(self, batch: Batch, step: int) -> list[tuple[Batch, int]]:
        """The parts that pass through the network at once, each with the seed of its dropout."""
        parts = enumerate(pieces(batch, self.piece_size))
        return [(part, self._seed + step + index * self.steps) for index, part in parts]

    def query(self, state: State, step: int) -> Tensor:
        batch = self.batch(step)
        sums = [partial(self._clipped_sum, piece, seed) for piece, seed in self.pieces(batch, step)]
        return summed(sums, self.parameters(state)) * (self.batch_size / records_in(batch) / self.clip)

    def whitened_query(self, whitening: Whitening, state: State, step: int) -> tuple[Tensor, Tensor]:
        point, batch = self.parameters(state), self.batch(step)
        cohorts = (self.record_gradients(point, *piece) for piece in self.pieces(batch, step))
        sums, moments = torch.zeros_like(point), point.new_zeros(len(point), whitening.entries(step))
        for cohort in chain.from_iterable(cohorts):
            found = dict(enumerate(cohort))
            whitening.prepare(found, self.clip, moments)
            sums += clipped_sum(list(found.values()), self.clip, self.smooth_clip)
        scale = self.batch_size / records_in(batch)
        return sums * (scale / self.clip), moments * scale

    def record_gradients(self, point: Tensor, batch: Batch, seed: int) -> list[list[Gradients]]:
        self._seed_dropout(seed)
        return self.gradients.record_gradients(point, batch)

    def _clipped_sum(self, batch: Batch, seed: int, point: Tensor) -> Tensor:
        self._seed_dropout(seed)
        return self.gradients.clipped_sum(point, batch, self.clip, self.smooth_clip)

    def _seed_dropout(self, seed: int) -> None:
        if isinstance(self.network, Isolated):  # Otherwise the model and its loss are known to draw nothing.
            seed_globally(self._device, seed)


@lru_cache(maxsize=4)
def _shuffled(count: int, seed: int, epoch: int, device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.default_rng((seed, epoch)).permutation(count)).to(device)
