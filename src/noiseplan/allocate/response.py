"""What allocators know of a run: how its objective responds to noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from noiseplan.privacy.strategy import Strategy

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Noise:
    """A candidate: the noise of a run, and the factor on the recipe's learning rate that goes with it."""

    multipliers: Array
    correlation: Strategy | None = None
    lr_scale: float = 1.0

    @property
    def bands(self) -> int:
        return self.correlation.bands if self.correlation else 1


@dataclass(frozen=True)
class Paths:
    """`count` noise paths on each of `draws` sequences of batches. Equal values give equal randomness."""

    seed: int
    count: int
    draws: int = 1


@dataclass(frozen=True)
class Propagation:
    """How noise reaches the objective, to second order, as seen by several independent probes.

    Independent noise adds `gains @ multipliers**2` to the objective. Noise of covariance S over the steps
    adds `tr(G S)`, where G is `factor @ factor.T`. Each probe's estimate is unbiased.
    """

    gains: Array
    """(probes, steps)"""
    factors: Array | None = None
    """(probes, steps, width)"""


class Response(Protocol):
    """Exact for a Linear, simulated with public data, and otherwise the optimizer's closed form."""

    @property
    def steps(self) -> int: ...

    @property
    def evidence(self) -> Literal["exact", "public-data", "optimizer-only"]: ...

    @property
    def usual_paths(self) -> int:
        """How many paths a sweep should have: at least 2, more where they are cheap and each says little."""

    @property
    def measure(self) -> str:
        """What `errors` reports, in words."""

    def rates(self) -> Array:
        """The learning rate at each step."""

    def retention(self) -> Array:
        """What weight decay leaves of an earlier error, at each step."""

    def prior(self, width: int) -> Array:
        """A factor of G, from the optimizer alone, on no particular scale. Exact if `width` is `steps`."""

    def propagation(self, noise: Noise, paths: Paths, width: int = 0) -> Propagation:
        """Measured along runs with independent noise. Factors come only with a positive `width`."""

    def slopes(self, noise: Noise, paths: Paths) -> tuple[Array, Array]:
        """For independent noise, each path's objective and its derivative in the log of each multiplier."""

    def errors(self, noises: Sequence[Noise], paths: Paths, *, selecting: bool = False) -> Array:
        """The objective on shared randomness, as (noises, draws, paths, folds of records).

        With `selecting`, it reads records that nothing was fitted to.
        """


@runtime_checkable
class Simulated(Protocol):
    """A response that need not be linear in the noise."""

    def injected(self, noise: Noise, paths: Paths, windows: Sequence[range]) -> Array:
        """The error that each window's noise causes, found by running: (paths, windows)."""
