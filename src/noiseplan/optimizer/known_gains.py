"""A response whose error is `gains @ multipliers**2`, with nothing to simulate."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np

from noiseplan.allocate.response import Array, Candidate, Noise, Paths, Propagation

if TYPE_CHECKING:
    from noiseplan.optimizer.hyperparameters import Group


@dataclass(frozen=True)
class KnownGains:
    compute_gains: Callable[[], Array]
    rates: Callable[[], Array]
    retention: Callable[[], Array]
    prior: Callable[[int], Array]
    evidence: Literal["exact", "optimizer-only"]
    measure: str
    usual_paths: int = 1
    groups: Sequence[Group] = ()
    """The optimizer's, if there is one."""

    @cached_property
    def gains(self) -> Array:
        return self.compute_gains()

    @cached_property
    def steps(self) -> int:
        return len(self.rates())

    def propagation(self, noise: Noise, paths: Paths, width: int = 0) -> Propagation:
        return Propagation(self.gains[None])

    def slopes(self, noise: Noise, paths: Paths) -> tuple[Array, Array]:
        terms = (self.gains * noise.multipliers**2)[None]
        return terms.sum(1), 2 * terms

    def errors(self, candidates: Sequence[Candidate], paths: Paths, *, selecting: bool = False) -> Array:
        return np.reshape([self.gains @ each.noise.multipliers**2 for each in candidates], (-1, 1, 1, 1))
