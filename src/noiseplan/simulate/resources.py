"""How much of a simulation runs at once. Sizes come from counts, never from a clock, so designs repeat."""

import math
from dataclasses import dataclass

from noiseplan.errors import NoDerivativeError, TooLargeError

STEP_WORK = 2_500_000
"""Multiplications in a design batch's forward pass, above which the batch is made smaller."""
RUN_WORK = 500_000_000
"""Multiplications in a simulated run's forward passes, above which `auto` compares on single paths."""
MIN_DESIGN_BATCH = 8
MAX_BATCH_REDUCTION = 32
OVERHEAD_BYTES = 2_000_000
"""A step that touches this much memory takes about as long as its calls into torch."""
CACHE_BYTES = 24_000_000
"""More paths together than fit in this are no faster."""
WHOLE_TAPE_BYTES = 2**30
WORKING_COPIES = 3
"""Temporaries and derivatives, for each byte that a step keeps."""


def design_batch_size(batch_size: int, record_work: int) -> int:
    least = max(MIN_DESIGN_BATCH, batch_size // MAX_BATCH_REDUCTION)
    return min(batch_size, max(least, STEP_WORK // record_work))


@dataclass(frozen=True)
class Resources:
    memory: int
    steps: int
    design_batch: int
    record_bytes: int
    point_bytes: int
    state_bytes: int
    maps_paths: bool
    missing_derivative: str | None = None

    def __post_init__(self) -> None:
        self._require(2 * WORKING_COPIES * (self.record_bytes + self._update_bytes), "One simulated path")

    def check_sweep(self) -> None:
        if self.missing_derivative:
            raise NoDerivativeError(
                f"The run's derivative was not measured, since the model has no second derivative "
                f"({self.missing_derivative})."
            )
        self._require(2 * self._checkpoint_bytes, "The derivative of a simulated path")

    def _require(self, least: int, subject: str) -> None:
        if self.memory < least:
            raise TooLargeError(
                f"{subject} needs at least {least:,} bytes, and the memory limit leaves it {self.memory:,}. "
                "Raise Options(memory=), or pass public_data=None to design from the optimizer alone."
            )

    @property
    def piece_size(self) -> int:
        """Records that pass through the network together. One step may take half of the memory."""
        return max(1, (self.memory // (2 * WORKING_COPIES) - self._update_bytes) // self.record_bytes)

    @property
    def is_small(self) -> bool:
        """Whether a step's operations are too short to share among threads."""
        return self._step_bytes <= CACHE_BYTES

    @property
    def cheap_paths(self) -> int:
        return min(max(OVERHEAD_BYTES // self._step_bytes, 1), 16) if self.maps_paths else 1

    def paths_at_once(self, sweeping: bool, noise_vectors: int) -> int:
        if not self.maps_paths:
            return 1
        kept = self._checkpoint_bytes if sweeping else noise_vectors * self.point_bytes
        fitting = self.memory // (kept + WORKING_COPIES * self._step_bytes)
        return max(1, min(fitting, CACHE_BYTES // self._step_bytes))

    def tape_steps(self, paths: int) -> int:
        """Steps whose graphs are kept together: all of a small run, otherwise one segment at most."""
        free = self.memory // paths - self._checkpoint_bytes - (WORKING_COPIES - 1) * self._step_bytes
        if self.steps * self._step_bytes <= min(free, WHOLE_TAPE_BYTES // paths):
            return self.steps
        return max(1, min(free // self._step_bytes, math.isqrt(self.steps) + 1))

    @property
    def _checkpoint_bytes(self) -> int:
        return 2 * (math.isqrt(self.steps) + 1) * self.state_bytes

    @property
    def _update_bytes(self) -> int:
        return 2 * self.state_bytes + self.point_bytes

    @property
    def _step_bytes(self) -> int:
        return self.design_batch * self.record_bytes + self._update_bytes
