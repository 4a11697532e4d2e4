"""A simulated run in a plan's geometry. It runs forward only: no plan is fitted along it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from noiseplan.geometry.whitening import Whitening
from noiseplan.privacy.geometry import Geometry
from noiseplan.simulate.adjoint import Run, noised
from noiseplan.simulate.descent import Descent
from noiseplan.simulate.randomness import Path, Stream, WhiteNoise


@dataclass(frozen=True, kw_only=True)
class WhitenedRun(Run):
    dynamics: Descent
    geometry: Geometry
    members: list[Path]
    multipliers: np.ndarray
    bands: int

    @torch.no_grad()
    def final(self) -> Tensor:
        training = self.dynamics
        state, size = training.start(self.paths), training.batch_size
        like = training.parameters(state)[0]
        whitening = Whitening(self.geometry, training.blocks, like, self.bands, self.paths)
        white = WhiteNoise(self.members, like.new_zeros(max(1, self.geometry.entries)), Stream.MOMENTS)
        for step, multiplier in enumerate(self.multipliers.tolist()):
            query, moments = training.whitened_query(whitening, state, step)
            scales = whitening.scales(step)
            query[:, : len(like)] *= scales.gradient
            release = noised(query, self.noise(step))
            if moments.numel():
                moments = moments * scales.moments + white(step) * multiplier
            whitening.restore(release[:, : len(like)].split(training.network.sizes, 1), step)
            whitening.learn(step, moments / size, multiplier / size)
            state = training.update(state, release, step)
            self.on_step(1)
        return training.parameters(state)
