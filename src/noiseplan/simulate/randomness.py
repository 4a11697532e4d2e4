"""Design-time randomness, regenerated from seeds. None of it is ever used in private training."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from noiseplan.allocate.response import Noise
from noiseplan.privacy.strategy import Strategy, next_noise

BLOCK_VALUES = 2**14


class Stream(IntEnum):
    BATCHES = 0
    DROPOUT = 1
    NOISE = 2
    PROBE = 3
    SKETCH = 4
    MOMENTS = 5


class Path(NamedTuple):
    """One simulated run. Paths of one `draw` share batches and dropout masks; `sign` mirrors the noise."""

    draw: int
    number: int
    sign: int = 1


def derived_seed(stream: Stream, *keys: int) -> int:
    return int(np.random.SeedSequence([stream, *keys]).generate_state(1)[0])


def normal(seed: int, shape: Sequence[int], like: Tensor) -> Tensor:
    generator = torch.Generator(like.device).manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=like.dtype, device=like.device)


def global_generators(device: torch.device) -> list[torch.Generator]:
    """What dropout reads. A model on an accelerator may draw on the CPU too, to skip a layer."""
    if device.type == "cpu":
        return [torch.default_generator]
    if device.type == "mps":
        return [torch.default_generator, torch.mps._get_default_mps_generator()]
    return [torch.default_generator, torch.get_device_module(device).default_generators[device.index]]


def seed_globally(device: torch.device, seed: int) -> None:
    """A model may also draw from Python, or from NumPy as SpecAugment does."""
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    for generator in global_generators(device):
        generator.manual_seed(seed)


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the global generators, and give them back as they were."""
    states = {generator: generator.get_state() for generator in global_generators(device)}
    pythons, numpys = random.getstate(), np.random.get_state()  # noqa: NPY002
    seed_globally(device, derived_seed(Stream.DROPOUT, seed))
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)  # noqa: NPY002
        for generator, state in states.items():
            generator.set_state(state)


class WhiteNoise:
    """Standard normal noise for any step, in any order. A path's values do not depend on its company."""

    def __init__(self, paths: Sequence[Path], like: Tensor, stream: Stream = Stream.NOISE) -> None:
        self._paths, self._like = paths, like
        self._seeds = [derived_seed(stream, path.draw, path.number) for path in paths]
        self._block_steps = max(1, BLOCK_VALUES // len(like))  # Seeding costs more than a small draw.
        self._held: tuple[int, Tensor] | None = None

    def __call__(self, step: int) -> Tensor:
        block, offset = divmod(step, self._block_steps)
        if self._held is None or self._held[0] != block:
            shape = (self._block_steps, len(self._like))
            drawn = {seed: normal(seed + block, shape, self._like) for seed in set(self._seeds)}
            pairs = zip(self._seeds, self._paths, strict=True)
            signed = [drawn[seed] if path.sign > 0 else -drawn[seed] for seed, path in pairs]
            self._held = block, torch.stack(signed, 1)
        return self._held[1][offset]


class PlannedNoise:
    """diag(multipliers) C^-1 z, a row at a time. Correlated noise must be asked for in order."""

    def __init__(self, noise: Noise, paths: Sequence[Path], like: Tensor) -> None:
        self._white, self._multipliers = WhiteNoise(paths, like), noise.multipliers.tolist()
        self._strategy = noise.correlation or Strategy.identity(len(noise.multipliers))
        self._history = like.new_zeros(self._strategy.memory, len(paths) * len(like))

    def __call__(self, step: int) -> Tensor:
        unit = self._white(step)
        if self._strategy.memory:
            weights, diagonal = self._strategy.recurrence(step)
            solved = next_noise(unit.flatten(), self._history, unit.new_tensor(weights), diagonal)
            self._history[self._strategy.slot(step)], unit = solved, solved.view_as(unit)
        return unit * self._multipliers[step]
