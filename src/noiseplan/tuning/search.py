"""Which rate to try next, and which to keep. Rates are powers of STRIDE times the starting rate."""

import numpy as np

STRIDE = 4.0


def next_power(scores: dict[float, float]) -> float:
    """Outwards while the best is at an end, and then halfway from it to its better neighbour."""
    if not scores:
        return 0.0
    tried = sorted(scores)
    best = max(tried, key=scores.__getitem__)
    if best == tried[0]:
        return best - 1
    if best == tried[-1]:
        return best + 1
    below, _, above = _around(best, tried)
    # The wider gap first, so that the best rate is closed in from both sides.
    return (best + max(below, above, key=lambda power: (abs(power - best), scores[power]))) / 2


def best_power(scores: dict[float, float]) -> float:
    """The top of the parabola through the best score and its neighbours."""
    tried = sorted(scores)
    best = max(tried, key=scores.__getitem__, default=0.0)
    if best not in tried[1:-1]:
        return best
    powers = _around(best, tried)
    curvature, slope, _ = np.polyfit(powers, [scores[power] for power in powers], 2)
    return float(-slope / (2 * curvature))


def _around(power: float, tried: list[float]) -> list[float]:
    place = tried.index(power)
    return tried[place - 1 : place + 2]
