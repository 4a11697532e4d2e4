"""The plan's unit noise, y = C^-1 z, one step at a time."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.strategy import next_noise
from noiseplan.training.arguments import check_noise_memory
from noiseplan.training.noise.device_normal import device_normal, works_on
from noiseplan.training.noise.randomness import Randomness

HOST = torch.device("cpu")
HOST_CHUNK, DEVICE_CHUNK = 2**20, 2**23
"""In entries. The host gains from a chunk that stays in its cache, and a device from few operations."""
HISTORY_SHARE = 0.25
"""Of a device's free memory. The rest is left for the optimizer's state and for larger batches."""


def working_dtype(parameters: Iterable[Tensor]) -> torch.dtype:
    """Never half precision, where norms overflow and noise is lost to rounding."""
    return torch.float64 if any(p.dtype == torch.float64 for p in parameters) else torch.float32


def _subtract(noise: Tensor, weights: np.ndarray, history: Tensor) -> Tensor:
    """In place, and never in the reduced precision that autocast or TF32 would give a matrix product."""
    rounded = torch.from_numpy(weights).to(history.dtype)
    return noise.addmv_(history.T, rounded.to(history.device), alpha=-1)


class Drawing(NamedTuple):
    """How noise is drawn for some device. With the run's key, this decides its values."""

    chunk: int
    is_on_device: bool


@dataclass(frozen=True)
class _Chunk:
    """The entries from `start` on of one step's noise."""

    step: int
    start: int
    values: Tensor

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.values))


class NoiseStream:
    """Each step's noise overwrites the oldest in the history, a chunk at a time, so no whole vector is made.

    A failure can therefore leave a step half drawn. The caller must `prepare` a step, count it, call `add`,
    and drop the sum if that fails. The rest of that step's noise is drawn before the history is next read.
    """

    def __init__(self, plan: Plan, parameters: list[Tensor], randomness: Randomness, memory: int) -> None:
        self._size, self.dtype = sum(p.numel() for p in parameters), working_dtype(parameters)
        check_noise_memory(plan, self._size * self.dtype.itemsize, memory)
        self._strategy, self.randomness = plan.correlation, randomness
        self._history = torch.zeros(plan.correlation.memory, self._size, dtype=self.dtype, device=HOST)
        self._device = HOST
        """Where the latest sum lay."""
        self._latest = self._before(0)
        """The latest chunk drawn. The history holds all earlier ones, and this one unless a failure came."""

    def prepare(self, step: int, device: torch.device) -> None:
        """Fixes where the step's noise is drawn, so that it is the same noise if the step then fails."""
        self._catch_up(step)
        self._follow(device)

    def add(self, step: int, total: Tensor, scale: float) -> None:
        """Adds `scale` times y_step to `total`, in place."""
        if (self._latest.step, self._latest.span.stop) > (step, 0):
            raise NoiseplanError(f"The noise of step {step} was drawn already, and can be used only once.")
        self.prepare(step, total.device)
        for chunk in self._rest_of(step, 0):
            total[chunk.span].add_(chunk.values.to(total.device), alpha=scale)

    def independent(self, step: int, like: Tensor) -> Tensor:
        """Unit noise for the step's moments, which no later step cancels."""
        return self._normal("moments", step, len(like), like.device)

    def drawing(self, device: torch.device) -> Drawing:
        """NumPy is the faster on the host, and alone has the draws of `secure=True`."""
        if device == HOST or self.randomness.secure or not works_on(device):
            return Drawing(HOST_CHUNK, is_on_device=False)
        return Drawing(DEVICE_CHUNK, is_on_device=True)

    def history_after(self, steps: int) -> Tensor:
        """What the next step needs, once so many are counted. It is not a copy."""
        self._catch_up(steps)
        return self._history

    def restore(self, history: Tensor, steps: int) -> None:
        """Goes on from a saved `history_after(steps)`."""
        self._history.copy_(history)
        self._latest = self._before(steps)

    def _before(self, step: int) -> _Chunk:
        return _Chunk(step, 0, self._history.new_empty(0))

    def _catch_up(self, steps: int) -> None:
        """Finishes the steps that were counted and then failed."""
        while (latest := self._latest).step < steps:
            self._keep(latest)
            for _ in self._rest_of(latest.step, latest.span.stop):
                pass

    def _rest_of(self, step: int, first: int) -> Iterator[_Chunk]:
        length = self.drawing(self._device).chunk
        for start in range(first, self._size, length):
            # Each chunk has a key of its own.
            purpose = f"noise from entry {start}" if start else "noise"
            noise = self._normal(purpose, step, min(length, self._size - start), self._device)
            if len(self._history):
                earlier = self._history[:, start : start + length]
                row = self._strategy.recurrence(step)
                noise = next_noise(noise.to(earlier.device), earlier, *row, _subtract)
            # Noted first: keeping it erases what it was computed from, and only keeping can be done twice.
            self._latest = chunk = _Chunk(step, start, noise)
            self._keep(chunk)
            yield chunk
        self._latest = self._before(step + 1)

    def _keep(self, chunk: _Chunk) -> None:
        if len(self._history):
            self._history[self._strategy.slot(chunk.step), chunk.span] = chunk.values

    def _normal(self, purpose: str, step: int, size: int, device: torch.device) -> Tensor:
        if self.drawing(device).is_on_device:
            return device_normal(self.randomness.seed(f"device {purpose}", step), size, self.dtype, device)
        precision = np.float64 if self.dtype == torch.float64 else np.float32
        return torch.from_numpy(self.randomness.normal(step, size, precision, purpose)).to(device)

    def _follow(self, device: torch.device) -> None:
        """Places the history at a device's first step, when the passes have taken the memory they need."""
        if device != self._device:
            has_room = self._history.nbytes <= HISTORY_SHARE * _free_bytes(device)
            try:
                self._history = self._history.to(device if has_room else HOST)
            except torch.OutOfMemoryError:
                self._history = self._history.to(HOST)
            self._device = device


def _free_bytes(device: torch.device) -> float:
    """A device that does not say, such as Apple's, is taken to share the host's memory."""
    report = getattr(getattr(torch, device.type, None), "mem_get_info", None)
    return report(device)[0] if report else math.inf
