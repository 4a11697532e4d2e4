"""Signs that a recipe will train badly under any plan. Each gives a sentence for the user, or None."""

import numpy as np

from noiseplan.allocate.response import Noise
from noiseplan.descriptions.problem import Problem

COLLAPSED_SHARE = 0.01
ENOUGH_SIGNAL = 30.0
"""A run's reach over its drift, below which even a large model's most telling direction stays in doubt."""
_EPOCH_REMEDIES = {"step": 'give the Recipe scheduler_interval="epoch"', "round": "restate it in rounds"}


def collapsed_rate(problem: Problem) -> str | None:
    """A scheduler written for epochs, and read once an update, is spent within the first few steps."""
    if not problem.unsimulated.groups:
        return None
    rates = problem.unsimulated.rates()
    is_alive = rates > COLLAPSED_SHARE * rates.max() * (1 + 1e-9)  # Two drops by 0.1 round to over 0.01.
    alive = int(np.flatnonzero(is_alive)[-1]) + 1
    if alive > problem.steps / 2 or alive == problem.steps - 1:
        return None
    unit = "round" if problem.privacy_unit == "client" else "step"
    remedy = f"If you step it once an epoch, {_EPOCH_REMEDIES[unit]} and design again."
    reading = f"a {unit}"
    if problem.scheduler_interval == "epoch":
        reading, remedy = "an epoch", "Decay more slowly, or train for fewer epochs."
    return (
        f"The learning rate collapses: after {unit} {alive:,} of {problem.steps:,} it is at most "
        f"{COLLAPSED_SHARE:.0%} of its peak, and a plan may all but drown the later {unit}s in noise. The "
        f"scheduler is read as stepping once {reading}. {remedy}"
    )


def drowned_signal(problem: Problem, noise: Noise) -> str | None:
    """Compares the noise with the most that clipped gradients could move the parameters."""
    if (drift := problem.drift) is None:
        return None
    motion = drift.motion(noise)
    if not motion.reach < motion.drift * min(drift.size**0.5, ENOUGH_SIGNAL):
        return None
    return (
        "The noise is so large that little or nothing will be learned: it moves the parameters "
        f"{motion.drift * drift.size**0.5 / motion.reach:,.1f} times as far as all the clipped gradients "
        "could. Raise the budget or the batch size, or use each record fewer times."
    )
