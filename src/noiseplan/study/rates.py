"""The one search for a learning rate that every plan of a study gets."""

import math
from dataclasses import replace

from noiseplan.allocate.response import Noise, Paths, Response

REACH = 12
"""In half octaves: from 1/64 to 64 times the recipe's rate."""
USUAL_TRIALS = 6


def best_rate(model: Response, noise: Noise, paths: Paths) -> float:
    """Walk downhill by factors of two from the plan's advice, then try the rates halfway."""
    scores: dict[int, float] = {}

    def best_with(*rungs: int) -> int:
        if fresh := [rung for rung in rungs if abs(rung) <= REACH and rung not in scores]:
            errors = model.errors([replace(noise, lr_scale=_rate(rung)) for rung in fresh], paths)
            scores.update(zip(fresh, errors.mean((1, 2, 3)).tolist(), strict=True))
        return min(scores, key=lambda rung: (scores[rung], rung))  # Where all diverge, go lower.

    centre = max(-REACH, min(REACH, round(2 * math.log2(noise.lr_scale))))
    while (best := best_with(centre - 2, centre, centre + 2)) != centre:
        centre = best
    return _rate(best_with(centre - 1, centre + 1))


def _rate(rung: int) -> float:
    return float(f"{2 ** (rung / 2):.2g}")
