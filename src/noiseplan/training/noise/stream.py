"""The plan's unit noise, y = C^-1 z, one step at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.strategy import next_noise
from noiseplan.training.checks.arguments import check_noise_memory
from noiseplan.training.noise.device_normal import device_normal
from noiseplan.training.noise.fused import FusedPass
from noiseplan.training.noise.randomness import Randomness
from noiseplan.training.noise.trials import kernel_works_on, tensors_work_on

HOST = torch.device("cpu")
HOST_CHUNK, DEVICE_CHUNK = 2**17, 2**23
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
    """How noise is drawn for some device. Every way has the same integers, but rounds its own way."""

    is_on_device: bool
    is_fused: bool


@dataclass(frozen=True)
class _Chunk:
    """The entries from `start` on of one step's noise."""

    step: int
    start: int
    values: Tensor
    unsettled: FusedPass | None = None
    """A pass over the whole step that may or may not have been launched."""

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.values))


class NoiseStream:
    """Each step's noise overwrites the oldest in the history, in one pass or by chunks. No vector is made.

    A failure can therefore leave a step half drawn. The caller must `prepare` a step, count it, call `add`,
    and drop the sum if that fails. The rest of that step's noise is drawn before the history is next read.

    A process that holds only some `spans` of the flat parameters gets those entries of the same noise. Its
    sums and its history are the concatenation of these spans.
    """

    def __init__(
        self,
        plan: Plan,
        parameters: list[Tensor],
        randomness: Randomness,
        memory: int,
        spans: Sequence[range] | None = None,
    ) -> None:
        self._spans = _checked([range(sum(p.numel() for p in parameters))] if spans is None else spans)
        self._size, self.dtype = sum(map(len, self._spans)), working_dtype(parameters)
        check_noise_memory(plan, self._size * self.dtype.itemsize, memory)
        self._strategy, self.randomness = plan.correlation, randomness
        self._history = torch.zeros(plan.correlation.memory, self._size, dtype=self.dtype, device=HOST)
        self._device = HOST
        """Where the latest sum lay."""
        self._latest = self._before(0)
        """The latest chunk drawn. The history holds all earlier ones, and this one unless a failure came."""

    def has_room_on(self, device: torch.device) -> bool:
        """For the history. Ask at the first step, when the passes have taken the memory they need."""
        return self._history.nbytes <= HISTORY_SHARE * _free_bytes(device)

    def prepare(self, step: int, device: torch.device, has_room: bool | None = None) -> None:
        """Fixes where the step's noise is drawn, so that it is the same noise if the step then fails."""
        self._catch_up(step)
        if device != self._device:
            has_room = self.has_room_on(device) if has_room is None else has_room
            try:
                self._history = self._history.to(device if has_room else HOST)
            except torch.OutOfMemoryError:
                self._history = self._history.to(HOST)
            self._device = device

    def add(self, step: int, total: Tensor, scale: float) -> None:
        """Adds `scale` times y_step to `total`, in place."""
        if total.shape != (self._size,):
            raise NoiseplanError(
                f"The noise has {self._size:,} entries, but the sum's shape is {total.shape}."
            )
        self._settle()
        if (self._latest.step, self._latest.span.stop) > (step, 0):
            raise NoiseplanError(f"The noise of step {step} was drawn already, and can be used only once.")
        self.prepare(step, total.device)
        self._finish(total, scale)

    def add_independent(self, step: int, measured: Tensor, scale: float) -> None:
        """`add`, for what a step measures beside its gradient: moments and votes."""
        if len(measured):
            measured.add_(self.independent(step, measured), alpha=scale)

    def independent(self, step: int, like: Tensor) -> Tensor:
        """Unit noise for the step's moments, which no later step cancels."""
        span = range(len(like))
        if not (span and self.drawing(like.device).is_fused):
            return self._normal("moments", step, span, like.device)
        key, noise = self.randomness.seed("moments", step), self._history.new_zeros(len(span))
        FusedPass(key, [span], self._history[:0], 0, (np.empty(0), 1.0)).run(noise, 1.0)
        return noise

    def drawing(self, device: torch.device) -> Drawing:
        """Once `prepare` has placed the history. NumPy is the faster on the host, and alone has `secure`."""
        may_draw = device != HOST and not self.randomness.secure
        may_fuse = may_draw and self.dtype == torch.float32 and self._history.device == device
        is_fused = may_fuse and kernel_works_on(device)
        return Drawing(is_fused or (may_draw and tensors_work_on(device)), is_fused)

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
        self._settle()
        while self._latest.step < steps:
            self._keep(self._latest)
            self._finish(None, 0.0)

    def _settle(self) -> None:
        """A pass erases what it was computed from, so it must run exactly once. Only the device knows."""
        if fused := self._latest.unsettled:
            self._latest = self._before(self._latest.step + fused.has_run())

    def _finish(self, total: Tensor | None, scale: float) -> None:
        """Draws what is left of the latest step's noise."""
        step, first = self._latest.step, self._latest.span.stop
        fits = total is None or (total.dtype == self.dtype and total.is_contiguous())
        if fits and first == 0 < self._size and self.drawing(self._device).is_fused:
            key, row = self.randomness.seed("noise", step), self._strategy.recurrence(step)
            slot = self._strategy.slot(step) if len(self._history) else 0
            fused = FusedPass(key, self._spans, self._history, slot, row)
            self._latest = _Chunk(step, 0, self._history.new_empty(0), unsettled=fused)
            fused.run(total, scale)
        else:
            for chunk in self._rest_of(step, first):
                if total is not None:
                    total[chunk.span].add_(chunk.values.to(total.device, total.dtype), alpha=scale)
        self._latest = self._before(step + 1)

    def _rest_of(self, step: int, first: int) -> Iterator[_Chunk]:
        length = DEVICE_CHUNK if self.drawing(self._device).is_on_device else HOST_CHUNK
        weights, diagonal = self._strategy.recurrence(step)
        for start, span in _pieces(self._spans, first, length):
            noise = self._normal("noise", step, span, self._device)
            if len(self._history):
                earlier = self._history[:, start : start + len(span)]
                noise = next_noise(noise.to(earlier.device), earlier, weights, diagonal, _subtract)
            # Noted first: keeping it erases what it was computed from, and only keeping can be done twice.
            self._latest = chunk = _Chunk(step, start, noise)
            self._keep(chunk)
            yield chunk

    def _keep(self, chunk: _Chunk) -> None:
        if len(self._history):
            self._history[self._strategy.slot(chunk.step), chunk.span] = chunk.values

    def _normal(self, purpose: str, step: int, span: range, device: torch.device) -> Tensor:
        if self.drawing(device).is_on_device:
            return device_normal(self.randomness.seed(purpose, step), span, self.dtype, device)
        precision = np.float64 if self.dtype == torch.float64 else np.float32
        values = self.randomness.normal(step, len(span), precision, purpose, span.start)
        return torch.from_numpy(values).to(device)


def _checked(spans: Sequence[range]) -> list[range]:
    """Those that hold anything. Two entries with the same noise would give away their difference."""
    held = [span for span in spans if span]
    ordered = pairwise([range(0), *sorted(held, key=lambda span: span.start)])
    if any(span.step != 1 or span.start < earlier.stop for earlier, span in ordered):
        raise NoiseplanError("A process's spans must be separate runs of the flat parameters' entries.")
    return held


def _pieces(spans: list[range], first: int, length: int) -> Iterator[tuple[int, range]]:
    """From entry `first` of the spans' concatenation on: each piece's start there, and its part of a span."""
    offset = 0
    for span in spans:
        for start in range(max(first - offset, 0), len(span), length):
            yield offset + start, span[start : start + length]
        offset += len(span)


def _free_bytes(device: torch.device) -> float:
    """A device that does not say, such as Apple's, is taken to share the host's memory."""
    report = getattr(getattr(torch, device.type, None), "mem_get_info", None)
    return report(device)[0] if report else math.inf
