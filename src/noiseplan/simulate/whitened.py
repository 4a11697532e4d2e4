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
    is_correlated: bool

    @torch.no_grad()
    def final(self) -> Tensor:
        training, geometry = self.dynamics, self.geometry
        state = training.start(self.paths)
        like = training.parameters(state)[0]
        whitening = Whitening(geometry, training.blocks, like, self.paths)
        white = WhiteNoise(self.members, like.new_zeros(max(1, geometry.entries)), Stream.MOMENTS)
        for step, multiplier in enumerate(self.multipliers.tolist()):
            query, moments = training.whitened_query(whitening, state, step)
            query[:, : len(like)] *= geometry.gradient_scale(step)
            release = noised(query, self.noise(step))
            parts = release[:, : len(like)].split(training.gradients.network.sizes, 1)
            whitening.restore(parts, step, self.is_correlated)
            if geometry.share(step):
                moments = moments * geometry.moment_scale(step) + white(step) * multiplier
            whitening.learn(step, moments / training.batch_size, multiplier / training.batch_size)
            state = training.update(state, release, step)
            self.on_step(1)
        return training.parameters(state)
