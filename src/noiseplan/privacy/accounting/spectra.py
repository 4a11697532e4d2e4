"""The total loss of each of one run's groups, as a Fourier transform, with one FFT for each knot."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import fft

from noiseplan.privacy.accounting.levels import Levels
from noiseplan.privacy.accounting.losses import TINY, Losses
from noiseplan.privacy.checks import Floats

# The bound rests on these.
_STAGE_ERROR = 1e-15  # of one FFT stage on masses that sum to 1: nine unit round-offs, where seven can occur
_EXTRA_STAGES = 4  # stand for the round-off of mixing, and of multiplying through logarithms
NEGLIGIBLE = 1e-22  # a transform this small is dropped: 1e7 times less than one stage's error
_DROPPED_FACTORS = 20  # whose errors count at a dropped frequency; about 2 can, among 1e7 factors

_LEAST_EXPONENT = -600  # keeps a moment above zero
_COMPACT_BELOW = 0.9  # dropping frequencies costs a copy, so wait until a tenth can go


def fft_error(size: float) -> float:
    """Bounds one FFT's error, relative to the Euclidean norm of its result."""
    return _STAGE_ERROR * (math.log2(size) + _EXTRA_STAGES)


@dataclass(frozen=True)
class Groups:
    """`losses` has one entry for each knot of `levels`, on a grid of this `width`."""

    losses: list[Losses]
    levels: Levels
    width: float

    @property
    def cut_off(self) -> float:
        """Bounds the probability that some step's loss is off the grid."""
        return self.levels.longest * max(losses.infinite for losses in self.losses)

    def log_totals(self, moments: Floats) -> Floats:
        """From `log_moments`, with a row for each knot, to the same with a row for each group."""
        return self.levels.counts @ self.levels.log_mix(moments)

    def round_off(self, size: float, live: float) -> float:
        """Bounds the Euclidean norm of the error in the tilted masses.

        An FFT has log2(size) stages, each off by under _STAGE_ERROR at each frequency. The errors of a
        product's factors add, and by Parseval the inverse transform's error is no larger in norm. Only
        a share `live` of the frequencies count in full: where the product is negligible, so are the errors
        of all but its few smallest factors.
        """
        factors = self.levels.longest * math.sqrt(2 * live) + min(self.levels.longest + 2, _DROPPED_FACTORS)
        return factors * _STAGE_ERROR * (math.log2(size) + _EXTRA_STAGES)

    def log_moments(self, tilts: Floats) -> Floats:
        """At least log E[exp(tilt * loss)] over finite losses, by knot and tilt."""
        start = min(losses.first for losses in self.losses)
        stop = max(losses.first + len(losses.masses) for losses in self.losses)
        masses = np.zeros((len(self.losses), stop - start))
        for row, losses in zip(masses, self.losses, strict=True):
            row[losses.first - start :][: len(losses.masses)] = losses.masses
        grid = np.arange(start, stop) * self.width
        peaks = np.maximum(tilts * grid[0], tilts * grid[-1])
        sums = [
            masses @ np.exp(np.maximum(tilt * grid - peak, _LEAST_EXPONENT))
            for tilt, peak in zip(tilts, peaks, strict=True)
        ]
        return np.log(sums).T + peaks

    def _spectrum(self, knot: int, size: int, tilt: float, moments: Floats) -> np.ndarray:
        first, masses, _ = self.losses[knot]
        indices = first + np.arange(len(masses))
        if tilt:
            with np.errstate(divide="ignore"):
                masses = np.exp(np.log(masses) + tilt * self.width * indices - moments[knot])
        else:
            masses = masses * np.exp(-moments[knot])
        return fft.rfft(np.bincount(indices % size, masses, size))

    def spectra(self, size: int, tilt: float, moments: Floats) -> np.ndarray:
        """The transform of each group's tilted total loss: the product of its steps' transforms.

        `moments` is the column of `log_moments` for this tilt.
        """
        levels = self.levels
        weights = np.exp(np.log(levels.weight) + (moments[levels.upper] - levels.log_mix(moments))[:, 0])
        starts = np.searchsorted(levels.upper, np.arange(len(self.losses) + 1))
        live = np.arange(size // 2 + 1)
        log_size, angle = np.zeros((2, levels.counts.shape[0], len(live)))
        lower = self._spectrum(len(self.losses) - 1, size, tilt, moments)
        for knot in reversed(range(len(self.losses))):
            upper, lower = lower, self._spectrum(max(knot - 1, 0), size, tilt, moments)
            block = slice(starts[knot], starts[knot + 1])
            mixed = lower[live] + weights[block, None] * (upper[live] - lower[live])
            counts = levels.dense_counts(block.start, block.stop)
            log_size += counts @ np.log(mixed.real**2 + mixed.imag**2 + TINY) / 2
            angle += counts @ np.arctan2(mixed.imag, mixed.real)
            # No factor exceeds 1, so a frequency that is far below round-off stays there.
            keep = log_size.max(axis=0) > math.log(NEGLIGIBLE)
            if keep.mean() < _COMPACT_BELOW:
                live, log_size, angle = live[keep], log_size[:, keep], angle[:, keep]
        spectra = np.zeros((len(log_size), size // 2 + 1), complex)
        spectra[:, live] = np.exp(log_size + 1j * angle)
        return spectra
