"""A response whose error is `gains @ multipliers**2`, with nothing to simulate."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from noiseplan.allocate.response import Array, Candidate, Noise, Paths, Propagation, Response

if TYPE_CHECKING:
    from noiseplan.advice.optimizer.hyperparameters import Group


class KnownGains(Response):
    groups: Sequence["Group"] = ()
    """The optimizer's, if there is one."""
    usual_paths = 1
    is_costly = False

    @property
    @abstractmethod
    def gains(self) -> Array: ...

    @cached_property
    def steps(self) -> int:
        return len(self.rates())

    def assumed_gains(self) -> Array:
        return self.gains

    def propagation(self, noise: Noise, paths: Paths, width: int = 0) -> Propagation:
        return Propagation(self.gains[None])

    def slopes(self, noise: Noise, paths: Paths) -> tuple[Array, Array]:
        terms = (self.gains * noise.multipliers**2)[None]
        return terms.sum(1), 2 * terms

    def errors(self, candidates: Sequence[Candidate], paths: Paths, *, selecting: bool = False) -> Array:
        return np.reshape([self.gains @ each.noise.multipliers**2 for each in candidates], (-1, 1, 1, 1))
