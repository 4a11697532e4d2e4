"""Simulated training in a plan's geometry. It runs forward only: no plan is fitted along it."""

from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from noiseplan.gradients.clipping import clipped_sums
from noiseplan.gradients.geometry.shaper import Shaper
from noiseplan.privacy.geometry import Geometry
from noiseplan.simulate.adjoint import Run
from noiseplan.simulate.batches import records_in
from noiseplan.simulate.randomness import Path, Stream, WhiteNoise
from noiseplan.simulate.training.dynamics import Training


@dataclass(frozen=True, kw_only=True)
class ShapedRun(Run):
    dynamics: Training
    geometry: Geometry
    members: list[Path]
    multipliers: np.ndarray
    is_correlated: bool

    @torch.no_grad()
    def final(self) -> Tensor:
        training, geometry = self.dynamics, self.geometry
        state = training.start(self.paths)
        like = training.parameters(state)[0]
        shaper = Shaper(geometry, training.blocks, like, self.paths)
        white = WhiteNoise(self.members, like.new_zeros(max(1, geometry.entries)), Stream.MOMENTS)
        for step, multiplier in enumerate(self.multipliers.tolist()):
            sums, moments = self._query(shaper, training.parameters(state), step)
            release = sums * geometry.gradient_scale(step) + self.noise(step)
            shaper.restore(release.split(training.gradients.network.sizes, 1), step, self.is_correlated)
            if geometry.share(step):
                moments = moments * geometry.moment_scale(step) + white(step) * multiplier
            shaper.learn(step, moments / training.batch_size, multiplier / training.batch_size)
            state = training.update(state, release, step)
            self.on_step(1)
        return training.parameters(state)

    def _query(self, shaper: Shaper, point: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """A whole batch's clipped sum, in clips, and its summed moments."""
        training, batch = self.dynamics, self.dynamics.batch(step)
        sums, moments = torch.zeros_like(point), point.new_zeros(())
        pieces = (training.record_gradients(point, *piece) for piece in training.pieces(batch, step))
        for cohort in chain.from_iterable(pieces):
            found = dict(enumerate(cohort))
            whitened = shaper.whiten(found)
            clipped = clipped_sums(list(whitened.values()), training.clip, training.smooth_clip)
            parts = shaper.part(dict(zip(whitened, clipped, strict=True)))
            sums += torch.cat([parts[index] for index in found], 1)
            if shaper.geometry.share(step):
                moments = moments + shaper.moments(found, [x.squared_norms() for x in cohort], training.clip)
        scale = training.batch_size / records_in(batch)
        return sums * (scale / training.clip), moments * scale
