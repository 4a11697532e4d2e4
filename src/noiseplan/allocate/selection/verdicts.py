"""What a design may claim: gains with their intervals, and the words for them."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from noiseplan.allocate.response import Array, Noise
from noiseplan.privacy.notes import Gain

CLEAR_GAIN = 0.005
"""A smaller share of the objective is not worth leaving uniform noise for."""
NOT_SIMULATED = "This comes from the optimizer alone: no run was simulated on public data."


@dataclass(frozen=True)
class Choice:
    noise: Noise
    method: str
    verdict: str
    gain: Gain | None = None


def paired_gain(baseline: Array, candidate: Array, measure: str) -> Gain | None:
    """From errors of shape (draws, paths, folds) on shared randomness. None if either run diverged.

    Draws are independent runs, and folds are disjoint held-out records: the interval covers both.
    """
    level = abs(baseline.mean())
    if not (np.isfinite(candidate).all() and 0 < level < np.inf):
        return None
    savings = (baseline - candidate).mean(1) / level
    means = [part for part in (savings.mean(1), savings.mean(0)) if len(part) > 1]
    variances = np.array([part.var(ddof=1) / len(part) for part in means])
    half = 0.0
    if variances.any():
        freedom = variances.sum() ** 2 / (variances**2 / [len(part) - 1 for part in means]).sum()
        half = stats.t.ppf(0.975, freedom) * variances.sum() ** 0.5
    return Gain(
        measure=measure, estimate=savings.mean(), low=savings.mean() - half, high=savings.mean() + half
    )


def is_clear(gain: Gain | None) -> bool:
    return gain is not None and gain.low > 0 and gain.estimate >= CLEAR_GAIN


def describe(gain: Gain | None) -> str:
    if gain is None:
        return "its simulated runs could not be compared with uniform noise's"
    direction = "lower" if gain.estimate >= 0 else "higher"
    change = f"{gain.measure} is {abs(gain.estimate):.1%} {direction} than with uniform noise"
    spread = f" (95% interval of the gain: {gain.low:.1%} to {gain.high:.1%})"
    return change if gain.low == gain.high else change + spread


def plan_name(method: str, noise: Noise) -> str:
    return f"correlated noise with {noise.bands} bands" if noise.bands > 1 else f"the {method} schedule"
