"""Baselines that read the optimizer's schedule."""

import numpy as np

from noiseplan.allocate.response import Array, Candidate, Noise, Paths, Response, mean_errors
from noiseplan.allocate.spending import Spending

GROWTH_LIMIT = 4.0
GROWTH_TRIALS = 11
"""Simulations in the geometric search: five across the range, then three halvings of two each."""


def decay(response: Response, spending: Spending) -> Noise:
    with np.errstate(divide="ignore"):
        later = np.append(np.cumsum(np.log(response.retention()[:0:-1]))[::-1], 0.0)
        weights = np.log(response.rates()) + later
    return spending.noise(np.exp(weights - weights.max()))


def geometric(response: Response, spending: Spending, paths: Paths) -> Noise:
    """The learning rate times exp(growth * t / (steps - 1)), with the growth that does best on `paths`."""
    tried: dict[float, tuple[float, Noise]] = {}

    def best_with(growths: Array) -> float:
        fresh = sorted(set(np.clip(growths, -GROWTH_LIMIT, GROWTH_LIMIT)) - set(tried))
        ramps = (np.exp(np.linspace(0, growth, response.steps)) for growth in fresh)
        noises = [spending.noise(response.rates() * ramp) for ramp in ramps]
        errors = mean_errors(response, [Candidate(noise) for noise in noises], paths)
        tried.update(zip(fresh, zip(errors, noises, strict=True), strict=True))
        return min(tried, key=lambda growth: (tried[growth][0], abs(growth)))

    best = best_with(np.linspace(-GROWTH_LIMIT, GROWTH_LIMIT, 5))
    for spacing in (1, 0.5, 0.25):
        best = best_with(best + spacing * np.array([-1, 1]))
    return tried[best][1]
