"""Replaces any number of distinct multipliers by mixtures of a few, never to the certificate's advantage.

Write mu = 1 / sigma. A step between two knots becomes a coin flip between them, weighted to keep its
total variation. The flip reveals at least as much as the step, at every epsilon: see "Many distinct
multipliers" in docs/certificate.md. The loss is of second order in the spacing of the knots.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, special

from noiseplan.privacy.checks import Floats

# The bound rests on these. A share is trusted only where its round-off is far below its margin.
_RESOLVED, _ABOVE_UNDERFLOW = 1e-7, 1e-290  # the least gap between knots: a share is then good to about 1e-6
_MARGIN = 1e-3  # of a notch, or 3e-5 of a share, is added before it is rounded up

# These only trade tightness against time: any values give a bound.
WEIGHTS = 32  # a weight is rounded up to a multiple of 1 / WEIGHTS
_FAINT = 0.02  # steps below this share of a typical mu hardly count, so they are raised to one knot
_CLOSER_FROM, _CLOSEST = 6, 1 / 8  # total variation saturates above this mu, so knots draw closer
_WIDER_BELOW, _WIDEST = 0.5, 5  # steps below this share of the largest mu hardly affect the tail


@dataclass(frozen=True)
class Levels:
    """Level i is knots[upper[i]] with probability weight[i], and otherwise the knot below it."""

    knots: Floats  # increasing values of mu
    upper: NDArray[np.intp]  # never decreasing
    weight: Floats
    counts: sparse.csc_array  # steps, by group and level

    @cached_property
    def longest(self) -> int:
        return int(self.counts.sum(axis=1).max())

    def dense_counts(self, start: int, stop: int) -> Floats:
        """counts[:, start:stop], many times faster than SciPy slices it."""
        ends = self.counts.indptr[start : stop + 1]
        entries, columns = slice(ends[0], ends[-1]), np.repeat(np.arange(stop - start), np.diff(ends))
        dense = np.zeros((self.counts.shape[0], stop - start))
        dense[self.counts.indices[entries], columns] = self.counts.data[entries]
        return dense

    def log_mix(self, log_moments: Floats) -> Floats:
        """From log E[...] with a row for each knot to the same with a row for each level."""
        weight = self.weight[:, None]
        with np.errstate(divide="ignore"):
            return np.logaddexp(
                np.log(weight) + log_moments[self.upper],
                np.log1p(-weight) + log_moments[np.maximum(self.upper - 1, 0)],
            )


Stage = tuple[Levels, float]
"""The groups of one run, and the rate at which a record is sampled. A record is in one group of each."""


def make_levels(mus: Floats, spacing: float) -> Levels:
    """`mus` has a row for each group, padded with zeros. Knots are about a factor 1 + spacing apart."""
    mus = np.sort(mus, axis=1)
    mus = np.array(list({row.tobytes(): row for row in mus}.values()))
    group, _ = np.nonzero(mus)
    faint = _FAINT * np.sqrt(np.mean(np.minimum(mus, 1) ** 2))
    steps = np.maximum(mus[mus > 0], faint)
    knots = _knots(np.unique(steps), spacing)
    upper = np.searchsorted(knots, steps)
    share = _share(knots[np.maximum(upper - 1, 0)], steps, knots[upper])
    notch = np.minimum(np.floor(share * WEIGHTS + _MARGIN).astype(np.intp), WEIGHTS - 1)
    keys, level = np.unique(upper * WEIGHTS + notch, return_inverse=True)
    counts = sparse.csc_array((np.ones(len(steps)), (group, level)))
    return Levels(knots, keys // WEIGHTS, (keys % WEIGHTS + 1) / WEIGHTS, counts)


def _knots(values: Floats, spacing: float) -> Floats:
    """Knots are taken from the values, so a schedule of a few phases is not changed at all."""
    chosen = [0]
    while chosen[-1] < len(values) - 1:
        last = values[chosen[-1]]
        closer = min(max(_CLOSER_FROM / last, _CLOSEST), 1)
        wider = min(max(_WIDER_BELOW * min(values[-1], 1) / last, 1), _WIDEST)
        reach = last * (1 + spacing * closer * wider)
        chosen.append(max(int(np.searchsorted(values, reach, side="right")) - 1, chosen[-1] + 1))
    return values[chosen]


def _share(low: Floats, mu: Floats, high: Floats) -> Floats:
    """Where mu's total variation lies between its knots', from 0 to 1; 1 if round-off could hide it."""
    at_low, at_mu, at_high = (  # erf(mu / sqrt(8)), less 1 where that keeps more digits
        np.where(high < 1, special.erf(x / np.sqrt(8)), -special.erfc(x / np.sqrt(8)))
        for x in (low, mu, high)
    )
    width = at_high - at_low
    clear = width > _RESOLVED * np.abs(at_low) + _ABOVE_UNDERFLOW
    return np.divide(at_mu - at_low, width, out=np.ones_like(mu), where=clear)
