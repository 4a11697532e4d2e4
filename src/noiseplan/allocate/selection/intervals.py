"""The one interval for a measured mean, for designs and for studies."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from noiseplan.allocate.response import Array

LEVEL = 0.05


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float
    p_value: float


def student(values: Array) -> Estimate:
    """From (runs, folds of records). Both are samples, so their variances add, with Welch's freedom."""
    mean = float(values.mean())
    margins = [margin for margin in (values.mean(1), values.mean(0)) if len(margin) > 1]
    variances = np.array([margin.var(ddof=1) / len(margin) for margin in margins])
    if not variances.any():
        return Estimate(mean, mean, mean, float(mean == 0))
    shares, error = variances / variances.sum(), variances.sum() ** 0.5
    law = stats.t(1 / (shares**2 / [len(margin) - 1 for margin in margins]).sum())
    half = float(law.ppf(1 - LEVEL / 2) * error)
    return Estimate(mean, mean - half, mean + half, float(2 * law.sf(abs(mean) / error)))
