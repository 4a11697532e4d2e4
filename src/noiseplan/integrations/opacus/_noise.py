"""The plan's noise, clip * diag(sigma) C^-1 z, one step at a time."""

import numpy as np
import torch
from torch import Tensor, nn

from noiseplan.integrations._arguments import check_noise_memory
from noiseplan.integrations._randomness import Randomness
from noiseplan.integrations.opacus._gradients import working_dtype
from noiseplan.privacy.plan import Plan


class NoiseStream:
    """Solves C y = z row by row. Row `t % (bands - 1)` of `history` holds y_t while later rows need it."""

    def __init__(
        self, plan: Plan, parameters: list[nn.Parameter], randomness: Randomness, memory: int
    ) -> None:
        size, dtype = sum(p.numel() for p in parameters), working_dtype(parameters)
        check_noise_memory(plan, size * dtype.itemsize, memory)
        self._plan, self.randomness = plan, randomness
        self.history = torch.zeros(plan.bands - 1, size, dtype=dtype, device=parameters[0].device)

    def add(self, clipped_sum: Tensor, step: int) -> Tensor:
        """The release of `step`. Steps must come in order, each once."""
        history = self.history = self.history.to(clipped_sum.device)
        slots, size = history.shape
        precision = np.float64 if history.dtype == torch.float64 else np.float32
        noise = torch.from_numpy(self.randomness.normal(step, size, precision)).to(history.device)
        if slots:
            row = self._plan.correlation.row(step)
            lags = (step - 1 - np.arange(slots)) % slots + 1
            noise.addmv_(history.T, torch.from_numpy(row[lags]).to(history), alpha=-1).div_(float(row[0]))
            history[step % slots] = noise
        return clipped_sum.add(noise, alpha=self._plan.clip * float(self._plan.noise_multipliers[step]))
