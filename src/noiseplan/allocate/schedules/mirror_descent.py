"""PB-AMD, the pathwise mirror descent of Biccari and Song, with their Armijo rule and stopping gap."""

from dataclasses import dataclass, replace

import numpy as np

from noiseplan.allocate.response import Array, Candidate, Noise, Paths, Response, mean_errors
from noiseplan.allocate.spending import Spending

FIRST_STEP, LARGEST_STEP, GROWTH, SUFFICIENT_DECREASE = 0.3, 2.0, 1.1, 0.1
TOLERANCE, MAX_SWEEPS = 1e-4, 60
EXACT_TOLERANCE, EXACT_MAX_SWEEPS = 1e-10, 5_000
COMPARED_ITERATES = 8
RESOLUTION = 1e-6
"""Values from a float32 simulation cannot show a smaller relative change."""


@dataclass(frozen=True)
class _Point:
    costs: Array
    value: float
    gradient: Array


def mirror_descent(
    response: Response, spending: Spending, paths: Paths, fresh: bool, choosing: Paths
) -> Noise:
    """The iterate that does best on the independent paths `choosing`."""
    iterates = descend(response, spending, paths, fresh)
    # Early iterates differ most, and the last may be the optimum.
    kept = np.unique(np.geomspace(1, len(iterates), COMPARED_ITERATES).round().astype(int) - 1)
    candidates = [Candidate(spending.noise(spending.bought(iterates[index]))) for index in kept]
    return candidates[mean_errors(response, candidates, choosing).argmin()].noise


def descend(response: Response, spending: Spending, paths: Paths, fresh: bool) -> list[Array]:
    """The costs at the start and after each accepted update."""

    def measure(costs: Array) -> _Point:
        charges = spending.bought(costs)
        values, slopes = response.slopes(spending.uncalibrated(charges), paths)
        return _Point(costs, values.mean(), -slopes.mean(0) / (2 * charges * spending.marginal_cost(charges)))

    exact = response.evidence != "public-data"
    tolerance, sweeps = (EXACT_TOLERANCE, EXACT_MAX_SWEEPS) if exact else (TOLERANCE, MAX_SWEEPS)
    here = measure(spending.fill(np.ones(response.steps)))
    iterates, step = [here.costs], FIRST_STEP
    # For a linear model this is F(uniform). Unlike F, it leaves out the loss that noise did not cause.
    scale = max(abs(here.gradient @ here.costs), 1e-3 * np.abs(here.gradient) @ here.costs)
    while sweeps > 0 and gap(here.costs, here.gradient, spending) > tolerance * scale and step > 1e-12:
        exponent = np.log(here.costs) - step * here.costs.sum() / scale * here.gradient
        trial = measure(spending.fill(np.exp(exponent + _group_least(-exponent, spending))))
        sweeps -= 1
        if _change(here, trial) > SUFFICIENT_DECREASE * here.gradient @ (trial.costs - here.costs):
            step /= 2
            continue
        here, step = trial, min(LARGEST_STEP, GROWTH * step)
        iterates.append(here.costs)
        if fresh and not exact:
            paths = replace(paths, seed=paths.seed + 1)
            here, sweeps = measure(here.costs), sweeps - 1
    return iterates


def gap(costs: Array, gradient: Array, spending: Spending) -> float:
    """The most that moving budget within groups could gain, to first order. Zero at a stationary point."""
    return float((gradient - _group_least(gradient, spending)) @ (costs - spending.least_cost))


def _change(here: _Point, trial: _Point) -> float:
    """Where rounding would decide the line search, the two gradients give the change instead."""
    if abs(trial.value - here.value) > RESOLUTION * abs(here.value):
        return trial.value - here.value
    return float((here.gradient + trial.gradient) @ (trial.costs - here.costs)) / 2


def _group_least(values: Array, spending: Spending) -> Array:
    least = np.full(spending.groups.max() + 1, np.inf)
    np.minimum.at(least, spending.groups, values)
    return least[spending.groups]
