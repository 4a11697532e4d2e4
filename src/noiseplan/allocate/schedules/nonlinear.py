"""Smoothed square-root steps from the linearized plan.

A path's derivative in a multiplier estimates that step's sensitivity at the current plan, but noisily. The
linearized ones carry the jumps and the fine detail with little noise, so the paths need only supply a
smooth correction to them: a few numbers, pooled over every sweep and shrunk toward no correction.
"""

from dataclasses import replace

import numpy as np
from numpy.polynomial.legendre import legvander

from noiseplan.allocate.response import Array, Noise, Paths, Response
from noiseplan.allocate.schedules.square_root import square_root_charges, square_root_noise
from noiseplan.allocate.spending import Spending

MAX_SWEEPS = 6
CORRECTION_DEGREE = 3
CORRECTION_LIMIT = 8.0
NEGLIGIBLE = 3e-4
"""A share of the error that is not worth another sweep."""


def nonlinear(response: Response, spending: Spending, sensitivities: Array, paths: Paths) -> Noise:
    """Correct the linearized `sensitivities`, on fresh `paths` at each sweep."""
    if response.evidence != "public-data" or not sensitivities.any():
        return square_root_noise(sensitivities, spending)
    basis = legvander(np.linspace(-1, 1, response.steps), min(CORRECTION_DEGREE, response.steps - 1))
    correction, pooled = np.ones(response.steps), []
    for sweep in range(MAX_SWEEPS):
        noise = spending.uncalibrated(square_root_charges(sensitivities * correction, spending))
        _, slopes = response.slopes(noise, replace(paths, seed=paths.seed + sweep))
        predicted = 2 * sensitivities * noise.multipliers**2
        # Least squares for slopes = predicted * (basis @ fit), where a slope's variance follows `predicted`.
        pooled.append(slopes @ basis @ np.linalg.pinv(basis.T @ (predicted[:, None] * basis)) @ basis.T)
        shares = predicted * correction / (predicted @ correction)
        target, error = _shrunk(np.concatenate(pooled), shares, correction)
        remaining = _spread(target / correction, shares)
        correction = target
        if remaining <= error + NEGLIGIBLE:
            break
    return square_root_noise(sensitivities * correction, spending)


def _shrunk(samples: Array, shares: Array, current: Array) -> tuple[Array, float]:
    """The pooled correction, and the share of the error that its sampling noise is expected to cost."""
    mean = samples.mean(0)
    if (level := shares @ mean) <= 0:  # Noise does not raise the objective on these paths.
        return current, np.inf
    # Only the proportions matter, so each path's overall level is taken out before its scatter is measured.
    scatter = (samples - np.outer(samples @ shares, mean / level)) / level
    error = float(_spread(scatter, shares).sum()) / (len(samples) * (len(samples) - 1))
    signal = _spread(mean / level, shares)
    trust = max(0.0, 1 - error / signal) if signal else 0.0
    return np.clip(1 + trust * (mean / level - 1), 1 / CORRECTION_LIMIT, CORRECTION_LIMIT), error


def _spread(ratios: Array, shares: Array) -> Array:
    """The relative error that a plan gives up when its sensitivities are off by these ratios."""
    return (ratios - (ratios @ shares)[..., None]) ** 2 @ shares / 4
