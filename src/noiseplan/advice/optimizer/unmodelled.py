"""An optimizer whose update noiseplan does not know. Uniform noise needs no model of it."""

from dataclasses import dataclass

import numpy as np

from noiseplan.advice.optimizer.known_gains import KnownGains
from noiseplan.allocate.response import Array


@dataclass
class Unmodelled(KnownGains):
    """No step is known to matter more than another."""

    reason: str
    length: int
    evidence, measure = "optimizer-only", "noise"

    @property
    def gains(self) -> Array:
        return np.ones(self.length)

    def rates(self) -> Array:
        return self.gains

    def retention(self) -> Array:
        return self.gains

    def prior(self, width: int) -> Array:
        return np.ones((self.length, 1))
