"""The square-root rule: the least `sum(sensitivities * multipliers**2)` that the budget allows."""

import numpy as np

from noiseplan.allocate.response import Array, Noise
from noiseplan.allocate.spending import Spending

AMPLIFIED_ROUNDS = 20
FLATTENING_POWERS = (0.6, 0.3, 0.0)


def square_root_charges(sensitivities: Array, spending: Spending) -> Array:
    """Equal marginal gain for each unit of cost, except where the floor binds."""
    charges = spending.charges(spending.uniform)
    for _ in range(1 if spending.amplified_rate is None else AMPLIFIED_ROUNDS):
        marginal = np.sqrt(sensitivities / spending.marginal_cost(charges)) / charges
        charges = np.maximum(spending.bought(spending.fill(spending.cost(charges) * marginal)), 1e-300)
    return charges


def square_root_noise(sensitivities: Array, spending: Spending) -> Noise:
    charges = square_root_charges(sensitivities, spending)
    best = spending.noise(charges)
    if spending.amplified_rate is not None:
        # The real accountant punishes small multipliers more than the stand-in, so try flatter schedules.
        for power in FLATTENING_POWERS:
            flatter = spending.noise(charges**power) if power else spending.uniform
            if sensitivities @ flatter.multipliers**2 >= sensitivities @ best.multipliers**2:
                break
            best = flatter
    return best
