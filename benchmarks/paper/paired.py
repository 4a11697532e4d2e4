"""Compares two methods over problem seeds by ranks, so that one wild seed counts as one seed."""

from typing import NamedTuple

import numpy as np
from scipy import stats

LEVEL = 0.05


class Paired(NamedTuple):
    """Reductions of the error, in percent."""

    estimate: float
    low: float
    high: float
    p_value: float


def signed_rank(errors: np.ndarray, baseline: np.ndarray) -> Paired:
    """Wilcoxon's exact two-sided test of the log ratios, with the Hodges-Lehmann estimate and interval.

    Under six seeds no interval reaches 95%, and its ends are NaN.
    """
    logs = np.log(baseline / errors)
    midpoints = np.sort((logs[:, None] + logs)[np.triu_indices(len(logs))] / 2)
    chances = np.ones(1)  # Of each sum of the positive ranks, if the methods are alike.
    for rank in range(1, len(logs) + 1):
        chances = (np.pad(chances, (0, rank)) + np.pad(chances, (rank, 0))) / 2
    cut = int((chances.cumsum() <= LEVEL / 2).sum())
    ends = (midpoints[cut - 1], midpoints[-cut]) if cut else (np.nan, np.nan)
    p_value = stats.wilcoxon(logs, method="exact").pvalue if logs.any() else 1.0
    return Paired(*(-100 * np.expm1(-value) for value in (np.median(midpoints), *ends)), p_value)
