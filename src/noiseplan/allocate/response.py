"""What allocators know of a run: how its objective responds to noise."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Literal, Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from noiseplan.privacy.geometry import Geometry
from noiseplan.privacy.notes import Gain
from noiseplan.privacy.strategy import Strategy

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Noise:
    multipliers: Array
    correlation: Strategy | None = None

    @property
    def bands(self) -> int:
        return self.correlation.bands if self.correlation else 1


@dataclass(frozen=True)
class Settings:
    """What a plan sets in a run besides its noise. The defaults leave the run as the user described it."""

    lr_scale: float = 1.0
    geometry: Geometry | None = None


@dataclass(frozen=True)
class Candidate:
    """A plan before it is certified. Allocators give its noise, and selection all the rest."""

    noise: Noise
    method: str = "uniform"
    predicted: float = 1.0
    """Its error over uniform noise's, under the optimizer's closed form."""
    settings: Settings = field(default=Settings(), kw_only=True)
    verdict: str = field(default="", kw_only=True)
    gain: Gain | None = field(default=None, kw_only=True)

    @property
    def name(self) -> str:
        bands = self.noise.bands
        noise = f"correlated noise with {bands} bands" if bands > 1 else f"the {self.method} schedule"
        if self.settings.geometry is None:
            return noise
        return "a geometry" if self.method == "uniform" else f"{noise} and a geometry"

    @property
    def is_plain(self) -> bool:
        """Whether this is uniform noise with no geometry."""
        return self.method == "uniform" and self.settings.geometry is None

    def at_rate(self, lr_scale: float) -> Self:
        return replace(self, settings=replace(self.settings, lr_scale=lr_scale))

    def in_geometry(self, geometry: Geometry | None) -> Self:
        return replace(self, settings=replace(self.settings, geometry=geometry))

    def chosen(self, verdict: str, gain: Gain | None = None) -> Self:
        return replace(self, verdict=verdict, gain=gain)


@dataclass(frozen=True)
class Paths:
    """`count` noise paths on each of `draws` sequences of batches. Equal values give equal randomness."""

    seed: int
    count: int
    draws: int = 1


LONG_RUN = 2**17
"""Past this many steps, a copy of all of a factor's columns costs more than the work on them."""


def column_blocks(factor: Array) -> list[Array]:
    return np.hsplit(factor, factor.shape[1]) if len(factor) > LONG_RUN else [factor]


class Use(IntEnum):
    """Each use of randomness has its own thousand seeds, so no plan is judged on paths that made it."""

    PROBING, DESCENDING, SCREENING, CONFIRMING = 0, 1, 2, 3  # in a design
    TUNING, CHECKING, EVALUATING = 7, 8, 9  # in a study

    def paths(self, seed: int, count: int, draws: int = 1, repeat: int = 0) -> Paths:
        return Paths(10_000 * seed + 1_000 * self + repeat, count, draws)


@dataclass(frozen=True)
class Propagation:
    """How noise reaches the objective, to second order, as seen by several independent probes.

    Independent noise adds `sensitivities @ multipliers**2` to the objective. Noise of covariance S over the
    steps adds `tr(G S)`, where G is `factor @ factor.T`. Each probe's estimate is unbiased.
    """

    sensitivities: Array
    """(probes, steps)"""
    factors: Array | None = None
    """(probes, steps, width)"""


class Scorer(Protocol):
    """All that selection needs."""

    @property
    def measure(self) -> str:
        """What `errors` reports, in words."""

    def errors(self, candidates: Sequence[Candidate], paths: Paths, *, selecting: bool = False) -> Array:
        """The objective on shared randomness, as (candidates, draws, paths, folds of records).

        With `selecting`, it reads records that nothing was fitted to.
        """


def mean_errors(
    scorer: Scorer, candidates: Sequence[Candidate], paths: Paths, *, selecting: bool = False
) -> Array:
    return scorer.errors(candidates, paths, selecting=selecting).mean((1, 2, 3))


class Response(Scorer, Protocol):
    """Exact for a Linear, simulated with public data, and otherwise the optimizer's closed form."""

    @property
    def steps(self) -> int: ...

    @property
    def evidence(self) -> Literal["exact", "public-data", "optimizer-only"]: ...

    @property
    def usual_paths(self) -> int:
        """How many paths a sweep should have: at least 2, more where they are cheap and each says little."""

    @property
    def is_costly(self) -> bool:
        """Whether one run takes so long that a design should make do with single paths."""

    def rates(self) -> Array:
        """The learning rate at each step."""

    def retention(self) -> Array:
        """What weight decay leaves of an earlier error, at each step."""

    def prior(self, width: int) -> Array:
        """A factor of G, from the optimizer alone, on no particular scale. Exact if `width` is `steps`."""

    def assumed_sensitivities(self) -> Array:
        """The sensitivities that a design goes by if it simulates nothing."""

    def propagation(self, noise: Noise, paths: Paths, width: int = 0) -> Propagation:
        """Measured along runs with independent noise. Factors come only with a positive `width`."""

    def slopes(self, noise: Noise, paths: Paths) -> tuple[Array, Array]:
        """For independent noise, each path's objective and its derivative in the log of each multiplier."""


@runtime_checkable
class Simulated(Protocol):
    """A response that need not be linear in the noise."""

    def injected(self, noise: Noise, paths: Paths, windows: Sequence[range]) -> Array:
        """The error that each window's noise causes, found by running: (paths, windows)."""
