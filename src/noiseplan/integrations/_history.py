"""Solving C y = z row by row, with y_t kept in slot `t % (bands - 1)` of a ring buffer."""

import numpy as np
from numpy.typing import NDArray

from noiseplan.privacy.plan import Plan


def history_weights(plan: Plan, step: int) -> tuple[NDArray[np.float64], float]:
    """The weights and diagonal in y_step = (z_step - weights @ history) / diagonal."""
    row = plan.correlation.row(step)
    return np.roll(row[:0:-1], step), float(row[0])
