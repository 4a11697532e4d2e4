"""The plan's unit noise, y = C^-1 z, one step at a time."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from noiseplan.integrations._arguments import check_noise_memory
from noiseplan.integrations._history import history_weights
from noiseplan.integrations._randomness import Randomness
from noiseplan.privacy.plan import Plan


def working_dtype(parameters: Iterable[Tensor]) -> torch.dtype:
    """Never half precision, where norms overflow and noise is lost to rounding."""
    return torch.float64 if any(p.dtype == torch.float64 for p in parameters) else torch.float32


class NoiseStream:
    def __init__(self, plan: Plan, parameters: list[Tensor], randomness: Randomness, memory: int) -> None:
        size, dtype = sum(p.numel() for p in parameters), working_dtype(parameters)
        check_noise_memory(plan, size * dtype.itemsize, memory)
        self._plan, self.randomness = plan, randomness
        self.history = torch.zeros(plan.bands - 1, size, dtype=dtype, device=parameters[0].device)

    def draw(self, step: int, device: torch.device) -> Tensor:
        """y_step. It needs every earlier step to have been kept."""
        history = self.history = self.history.to(device)
        precision = np.float64 if history.dtype == torch.float64 else np.float32
        noise = torch.from_numpy(self.randomness.normal(step, history.shape[1], precision)).to(device)
        if len(history):
            weights, diagonal = history_weights(self._plan, step)
            noise.addmv_(history.T, history.new_tensor(weights.tolist()), alpha=-1).div_(diagonal)
        return noise

    def keep(self, step: int, noise: Tensor) -> None:
        if len(self.history):
            self.history[step % len(self.history)] = noise
