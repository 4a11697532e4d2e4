"""One search for a learning rate, so that every method gets the same effort."""

from collections.abc import Callable

import numpy as np

TUNING_SEED = 100


def best_rate(score: Callable[[float], float], start: float) -> float:
    """Factors of 2 until both neighbours of the best are worse, then the top of their parabola."""
    while True:
        rates = start * np.array([0.5, 1, 2])
        scores = [score(rate) for rate in rates]
        if scores[1] == max(scores):
            curvature, slope, _ = np.polyfit([-1, 0, 1], scores, 2)
            return rounded(start * 2 ** (-slope / (2 * curvature)))
        start = rates[np.argmax(scores)]


def rounded(rate: float) -> float:
    return float(f"{rate:.2g}")
