"""The budget as allocators see it: a total cost for each group of steps that can share a record.

Under Poisson sampling the cost is a stand-in, the Renyi divergence of order 2. It only steers:
`noise` hands every schedule to the real accountant.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from noiseplan.allocate.response import Array, Noise
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.calibration import calibrate
from noiseplan.privacy.sampling import Sampling
from noiseplan.privacy.strategy import Strategy

MAX_EXPONENT = 600.0


@dataclass(frozen=True)
class Spending:
    sampling: Sampling
    budget: Budget
    steps: int
    floor: float
    bands: int = 1
    floor_share: float = 0.0
    """Where `floor` is zero, the least charge as a share of uniform noise's."""

    def noise(self, schedule: Array, correlation: Strategy | None = None) -> Noise:
        """The calibrated noise whose charges follow `schedule`."""
        return self._calibrated(schedule, self.least_charge, correlation)

    @cached_property
    def uniform(self) -> Noise:
        return self._calibrated(np.ones(self.steps), self.floor)

    @cached_property
    def least_charge(self) -> float:
        return self.floor or self.floor_share * self.charges(self.uniform)[0]

    def with_bands(self, bands: int) -> "Spending":
        """Bands cost amplification, so they change nothing where there is none."""
        is_changed = bands != self.bands and self.sampling.is_amplified
        return replace(self, floor=self.least_charge, bands=bands) if is_changed else self

    def _calibrated(self, schedule: Array, floor: float, correlation: Strategy | None = None) -> Noise:
        return Noise(
            calibrate(schedule, self.sampling, self.budget, floor=floor, bands=self.bands), correlation
        )

    def charges(self, noise: Noise) -> Array:
        return self.sampling.unit_charge / noise.multipliers**2

    def uncalibrated(self, charges: Array) -> Noise:
        """The noise of these very charges, for simulation only."""
        return Noise(np.sqrt(self.sampling.unit_charge / charges))

    @cached_property
    def amplified_rate(self) -> float | None:
        """The sampling rate where it bends the cost, and None where a step costs just its charge."""
        if not self.sampling.is_amplified or self.charges(self.uniform)[0] > MAX_EXPONENT / 20:
            return None
        return self.sampling.group_rate(self.bands)

    def cost(self, charges: Array) -> Array:
        if (rate := self.amplified_rate) is None:
            return charges
        return np.log1p(rate**2 * np.expm1(np.minimum(2 * charges, MAX_EXPONENT)))

    def bought(self, costs: Array) -> Array:
        """The charges that have these costs."""
        if (rate := self.amplified_rate) is None:
            return costs
        return np.log1p(np.expm1(np.minimum(costs, MAX_EXPONENT)) / rate**2) / 2

    def marginal_cost(self, charges: Array) -> Array:
        if (rate := self.amplified_rate) is None:
            return np.ones_like(charges)
        return 2 * rate**2 / (rate**2 + (1 - rate**2) * np.exp(-2 * charges))

    @cached_property
    def groups(self) -> np.ndarray:
        return np.arange(self.steps) % self.sampling.period(self.bands)

    @cached_property
    def group_total(self) -> float:
        """What each group may cost: as much as the longest one does under uniform noise."""
        return float(self.cost(self.charges(self.uniform))[self.groups == 0].sum())

    @cached_property
    def least_cost(self) -> float:
        return float(self.cost(np.array(self.least_charge)))

    def group_sums(self, values: Array) -> Array:
        """For each step, the sum of `values` over its group."""
        return np.bincount(self.groups, values)[self.groups]

    def fill(self, weights: Array) -> Array:
        """Costs max(least, k * weights), with the k for each group that spends its total."""
        weights = np.maximum(weights / weights.max(), 1e-300) if weights.any() else np.ones(self.steps)
        free = np.ones(self.steps, dtype=bool)
        while True:
            left = self.group_total - self.least_cost * self.group_sums(1.0 - free)
            totals = self.group_sums(weights * free)
            costs = left * np.divide(weights, totals, where=free, out=np.zeros(self.steps))
            if np.all(costs[free] >= self.least_cost):
                return np.maximum(costs, self.least_cost)
            free &= costs >= self.least_cost
