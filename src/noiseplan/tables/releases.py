"""All that standardising learns from private records: five noisy sums over the whole table.

A record adds a vector of norm at most 1 to each sum. That vector depends on the record, and on earlier sums,
and on no other record. So each sum is one Gaussian step that takes every record, and `priced` says so.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from noiseplan.privacy.runs import PrivacyUnit, Run, checked_run
from noiseplan.privacy.sampling import Sampling
from noiseplan.training.noise.randomness import Randomness

HISTOGRAMS = 4
COUNTING = 0.1
"""The part of the moments' budget that counts the records, by the weights that clipping gives them."""
LEAST_POWER, MOST_POWER = -40, 60
_SIZES = 2.0 ** np.arange(LEAST_POWER, MOST_POWER + 1)
BINS = np.concatenate([-_SIZES[::-1], _SIZES])
"""What each bin of a histogram stands for, in rising order."""


def priced(multiplier: float, everyone: Sampling, unit: PrivacyUnit) -> Run:
    """The histograms, and then the moments, which get the budget of two."""
    return checked_run([multiplier] * HISTOGRAMS + [multiplier / math.sqrt(2)], everyone, 1, 0.0, unit)


class Releases:
    """`read` yields the table in blocks of float64 rows, with one row for each unit of privacy."""

    def __init__(self, read: Callable[[], Iterator[Tensor]], run: Run, randomness: Randomness) -> None:
        self._read, self._randomness = read, randomness
        self._multipliers = enumerate(run.sigmas.tolist())  # It runs out, so no release goes unpaid.

    def histograms(self, centres: np.ndarray, beyond: np.ndarray) -> tuple[np.ndarray, float]:
        """Of each column's distances from its centre, as (columns, BINS), and the deviation of their noise.

        Only distances above `beyond` vote. A record with k votes gives each the weight 1 / sqrt(k).
        """
        return self._noisy_sum(
            lambda rows: _votes(rows - torch.from_numpy(centres), torch.from_numpy(beyond))
        )

    def moments(self, centres: np.ndarray, spreads: np.ndarray, radii: np.ndarray) -> tuple[np.ndarray, ...]:
        """The means of the standardised values and of their squares, and the deviation of each one's noise.

        A record counts in full if its values' norm is within `radii[0]`, and its squares' within `radii[1]`.
        """
        units = radii / math.sqrt((1 - COUNTING) / 2)

        def clipped(rows: Tensor) -> Tensor:
            values = ((rows - torch.from_numpy(centres)) / torch.from_numpy(spreads)).nan_to_num(0, 0, 0)
            values = values.clamp(-1e30, 1e30)  # so that no norm overflows
            one = rows.new_full((len(rows), 1), math.sqrt(COUNTING))
            vectors = torch.cat([one, values / units[0], values.square() / units[1]], 1)
            return (vectors / vectors.norm(dim=1, keepdim=True).clamp(min=1)).sum(0)

        sums, deviation = self._noisy_sum(clipped)
        count = max(sums[0], deviation) / math.sqrt(COUNTING)
        return sums[1:].reshape(2, -1) * units[:, None] / count, deviation * units / count

    def _noisy_sum(self, summed: Callable[[Tensor], Tensor]) -> tuple[np.ndarray, float]:
        step, multiplier = next(self._multipliers)
        total = np.asarray(sum(summed(rows).numpy() for rows in self._read()))
        noise = self._randomness.normal(step, total.size, np.float64, purpose="columns")
        return total + multiplier * noise.reshape(total.shape), multiplier


def _votes(distances: Tensor, beyond: Tensor) -> Tensor:
    """A vote is split between the two bins around its distance, so that the histogram keeps the mean."""
    is_voting = distances.isfinite() & (distances.abs() > beyond)
    weights = is_voting / is_voting.sum(1, keepdim=True).clamp(min=1).double().sqrt()
    sizes = distances.abs().nan_to_num(1).clamp(_SIZES[0], np.nextafter(_SIZES[-1], 0))
    mantissas, exponents = torch.frexp(sizes)
    outer_share, inner = 2 * mantissas - 1, exponents.long() - 1 - LEAST_POWER
    votes = distances.new_zeros(len(BINS), distances.shape[1])
    for place, share in ((inner, 1 - outer_share), (inner + 1, outer_share)):
        bins = torch.where(distances > 0, len(_SIZES) + place, len(_SIZES) - 1 - place)
        votes.scatter_add_(0, bins, weights * share)
    return votes.T
