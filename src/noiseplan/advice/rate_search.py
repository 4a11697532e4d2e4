"""The one search for a learning rate, for designs, studies and tunings: which to try next, and to keep.

A rate is a power of some stride, times the starting rate. Higher scores are better.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

STRIDE = 4.0
"""A tuning's, whose trials are few. A simulation's is 2."""
TIED = 3.0
"""Scores within this many deviations of each other tell nothing of which rate is better."""
LEAP = 1.5
USUAL_TRIALS = 6


def next_power(scores: dict[float, float], deviation: float) -> float:
    """Outwards while the best is at an end, and then halfway from it to its better neighbour.

    While all the scores tie, the start may be far too low or far too high, so it leaps each way in turn.
    """
    if len(scores) < 2:
        return float(-len(scores))
    if all_tie(scores, deviation):
        return min(scores) - LEAP if len(scores) % 2 else max(scores) + LEAP
    tried = sorted(scores)
    best = max(tried, key=scores.__getitem__)
    if best == tried[0]:
        return best - 1
    if best == tried[-1]:
        return best + 1
    below, _, above = _around(best, tried)
    # The wider gap first, so that the best rate is closed in from both sides.
    return (best + max(below, above, key=lambda power: (abs(power - best), scores[power]))) / 2


def best_power(scores: dict[float, float], deviation: float) -> float:
    """The top of the parabola through the best score and its neighbours, or the start if all tie."""
    if not scores or all_tie(scores, deviation):
        return 0.0
    tried = sorted(scores)
    best = max(tried, key=scores.__getitem__)
    if best not in tried[1:-1]:
        return best
    powers = _around(best, tried)
    curvature, slope, _ = np.polyfit(powers, [scores[power] for power in powers], 2)
    return float(-slope / (2 * curvature))


def best_factor(errors: Callable[[NDArray], NDArray], start: float, limits: tuple[float, float]) -> float:
    """For simulated runs: the factor on a rate with the least error, on one ladder of half octaves.

    `errors` gets all the factors so far each time, since a worst ratio compares only those of one call.
    A simulation remembers its runs.
    """
    first, lowest, highest = np.round(2 * np.log2([np.clip(start, *limits), *limits])) / 2
    powers = np.unique(np.clip(first + np.arange(-1, 2), lowest, highest))
    while True:
        scores = dict(zip(powers.tolist(), (-errors(2**powers)).tolist(), strict=True))
        power = np.clip(next_power(scores, 0), lowest, highest)
        if power in scores or 2 * power % 1:
            return float(2 ** (first if all_tie(scores, 0) else max(scores, key=scores.__getitem__)))
        powers = np.union1d(powers, power)


def all_tie(scores: dict[float, float], deviation: float) -> bool:
    return max(scores.values()) - min(scores.values()) <= TIED * deviation


def _around(power: float, tried: list[float]) -> list[float]:
    place = tried.index(power)
    return tried[place - 1 : place + 2]
