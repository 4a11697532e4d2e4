"""Which rate to try next, and which to keep. Rates are powers of STRIDE times the starting rate."""

import numpy as np

STRIDE = 4.0
TIED = 3.0
"""Scores within this many deviations of each other tell nothing of which rate is better."""
LEAP = 1.5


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


def all_tie(scores: dict[float, float], deviation: float) -> bool:
    return max(scores.values()) - min(scores.values()) <= TIED * deviation


def _around(power: float, tried: list[float]) -> list[float]:
    place = tried.index(power)
    return tried[place - 1 : place + 2]
