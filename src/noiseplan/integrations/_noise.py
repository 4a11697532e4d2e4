"""The plan's unit noise, y = C^-1 z, one step at a time."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from noiseplan.integrations._arguments import check_noise_memory
from noiseplan.integrations._randomness import Randomness
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.strategy import next_noise


def working_dtype(parameters: Iterable[Tensor]) -> torch.dtype:
    """Never half precision, where norms overflow and noise is lost to rounding."""
    return torch.float64 if any(p.dtype == torch.float64 for p in parameters) else torch.float32


def _subtract(noise: Tensor, weights: np.ndarray, history: Tensor) -> Tensor:
    """In place, and never in the reduced precision that autocast or TF32 would give a matrix product."""
    return noise.addmv_(history.T, history.new_tensor(weights.tolist()), alpha=-1)


class NoiseStream:
    def __init__(self, plan: Plan, parameters: list[Tensor], randomness: Randomness, memory: int) -> None:
        size, dtype = sum(p.numel() for p in parameters), working_dtype(parameters)
        check_noise_memory(plan, size * dtype.itemsize, memory)
        self._strategy, self.randomness = plan.correlation, randomness
        self.history = torch.zeros(plan.correlation.memory, size, dtype=dtype, device=parameters[0].device)

    def draw(self, step: int, device: torch.device) -> Tensor:
        """y_step. It needs every earlier step to have been kept."""
        history = self.history = self.history.to(device)
        noise = self._normal("noise", step, history.shape[1]).to(device)
        if not len(history):
            return noise
        return next_noise(noise, history, *self._strategy.recurrence(step), _subtract)

    def independent(self, step: int, like: Tensor) -> Tensor:
        """Unit noise for the step's moments, which no later step cancels."""
        return self._normal("moments", step, len(like)).to(like.device)

    def _normal(self, purpose: str, step: int, size: int) -> Tensor:
        precision = np.float64 if self.history.dtype == torch.float64 else np.float32
        return torch.from_numpy(self.randomness.normal(step, size, precision, purpose))

    def keep(self, step: int, noise: Tensor) -> None:
        if len(self.history):
            self.history[self._strategy.slot(step)] = noise
