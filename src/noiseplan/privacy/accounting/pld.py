"""Composes privacy loss distributions with one FFT for each knot, on a grid fitted to the answer.

Three things could make an FFT understate delta, and each is bounded and added to it: mass cut off a
step's tail, mass that wraps around the window, and round-off. Everything else only affects tightness.
"""

import math
from dataclasses import replace

import numpy as np
from scipy import fft, sparse

from noiseplan.privacy.accounting.levels import Levels
from noiseplan.privacy.accounting.losses import (
    MAX_EXPONENT,
    TINY,
    Losses,
    gaussian_losses,
    gaussian_range,
    zcdp_losses,
    zcdp_reach,
)
from noiseplan.privacy.checks import Floats

# The bound rests on these.
# Tilting errs by a relative 1e-13 for each mass, so by 1e-6 over the most steps: well inside the slack.
_SLACK = 1e-4  # the share of delta given to each of: cut tails, the window, relative round-off
_STAGE_ERROR = 1e-15  # of one FFT stage on masses that sum to 1: nine unit round-offs, where seven can occur
_EXTRA_STAGES = 4  # stand for the round-off of mixing, and of multiplying through logarithms
_NEGLIGIBLE = 1e-22  # a transform this small is dropped: 1e7 times less than one stage's error
_DROPPED_FACTORS = 20  # whose errors count at a dropped frequency; about 2 can, among 1e7 factors

# These keep floats finite. Each errs upwards, or by far less than the round-off that is allowed for.
MIN_DELTA, MAX_SELECTION_RHO = 1e-30, 200.0  # beyond these, only the closed forms are used
_LEAST_SELECTION_RHO = 1e-24  # a smaller charge is raised to this, so that `zcdp_losses` finds its root
_LEAST_EXPONENT = -600  # keeps a moment above zero
_LEAST_DIVISOR = 1e-100  # for a tilt, or a gap between two, of zero
_MOST_SHARE = 1 - 1e-9  # of a grid cell, which keeps a logarithm finite where the cell is wide

# These only trade tightness against time: any values give a bound.
_MAX_POINTS = 2**21  # of one grid: 16 MiB for each array
_LEAST_WORK, _STEPS_PER_WORK, _MOST_WORK = 1e4, 20, 5e4  # points in all grids, times the tolerance
_SPARE_GRIDS = 4  # the work that is not a knot's or a group's
_ATTEMPTS, _REMOVING_EXCESS, _ADDING_EXCESS = 4, 1.25, 4  # grids to try, and how far each may overrun
_TILTS, _FALL_STRIDE = np.geomspace(0.1, 1e4, 40), 3  # in units of 1 / guess; the lower tail needs fewer
_AIM = 0.9  # the answer is a little below the guess, which is an earlier bound
_KERNEL_REACH, _USUAL_LIVE = 0.6, 0.1  # in units of 1 / tilt, and a share: they predict the round-off
_MOST_WIDENING = 2  # of the window, for the sake of a tilt
_SMALL_ERROR, _NEAR_BEST = 3e-3, 0.5  # a tilt will do at this share of delta, or this near the best in log
_COMPACT_BELOW = 0.9  # dropping frequencies costs a copy, so wait until a tenth can go


def pld_epsilons(
    levels: Levels,
    rate: float,
    delta: float,
    selection_rho: float,
    guess: float,
    tolerance: float,
    adding: float,
) -> tuple[float, float]:
    """Bounds for removing and for adding a record in the worst group; infinite where none is found.

    They are about `tolerance` loose if `guess` is near the answer. `adding` is a bound already known for
    adding a record, which is improved only if it is the larger of the two.
    """
    if delta < MIN_DELTA or selection_rho > MAX_SELECTION_RHO:
        return math.inf, adding
    mus = levels.knots
    if selection_rho:
        selection_rho = max(selection_rho, _LEAST_SELECTION_RHO)
        levels = _with_one_more_step(levels)
    steps = levels.longest
    tail = _SLACK * delta / steps
    # Rounding adds about width^2 / 6 to a step's variance, and at most width to its loss. Epsilon grows by
    # about slope / 2 for each unit of variance, as a Gaussian's does.
    slope = 1 + 2 * (2 - math.log(delta)) / guess
    width = max(math.sqrt(12 * tolerance * guess / (slope * steps)), tolerance * guess / steps)
    # Past this many points in all grids together, the grid gets coarser instead of the answer slower.
    work = min(_LEAST_WORK + levels.counts.data.sum() / _STEPS_PER_WORK, _MOST_WORK) / tolerance
    most = min(_MAX_POINTS, work / (len(mus) + levels.counts.shape[0] + _SPARE_GRIDS))
    low, high = gaussian_range(mus[-1], rate, tail)
    width = max(width, (high - low) / most, 2 * zcdp_reach(selection_rho, tail) / most)
    for _ in range(_ATTEMPTS):
        pairs = [gaussian_losses(mu, rate, width, tail) for mu in mus]
        selection = [zcdp_losses(selection_rho, width, tail)] if selection_rho else []
        total = _Sum([pair[0] for pair in pairs] + selection, levels, width, delta, guess)
        if total.points <= _REMOVING_EXCESS * most:
            removing = total.epsilon()
            if adding > removing:
                total = _Sum([pair[1] for pair in pairs] + selection, levels, width, delta, guess)
                adding = min(adding, total.epsilon() if total.points <= _ADDING_EXCESS * most else math.inf)
            return removing, adding
        width *= total.points / most
    return math.inf, adding


def _with_one_more_step(levels: Levels) -> Levels:
    """Every group gets one step at a knot past the last."""
    counts = sparse.hstack(
        [levels.counts, sparse.csc_array(np.ones((levels.counts.shape[0], 1)))], format="csc"
    )
    upper, weight = np.append(levels.upper, len(levels.knots)), np.append(levels.weight, 1.0)
    return replace(levels, upper=upper, weight=weight, counts=counts)


class _Sum:
    """The total loss of each group. `losses` has one entry for each knot."""

    def __init__(
        self, losses: list[Losses], levels: Levels, width: float, delta: float, guess: float
    ) -> None:
        self.losses, self.levels, self.width, self.delta = losses, levels, float(width), delta
        rates = _TILTS / guess
        tilts, falls = np.append(0, rates), rates[::_FALL_STRIDE]
        moments = self._log_moments(np.concatenate([tilts, -falls]))
        worst = (levels.counts @ levels.log_mix(moments)).max(axis=0)
        rising, falling = worst[: len(tilts)], worst[len(tilts) :]

        # Chernoff bounds: at most _SLACK * delta lies above `top`, and as little below `bottom`.
        log_slack = math.log(_SLACK * delta)
        top = np.min((rising[1:] - log_slack) / rates)
        bottom = min(np.max((log_slack - falling) / falls), top)

        # Weighting a loss x by exp(tilt * x) lifts a far tail clear of round-off. It also magnifies what
        # wraps around, so take the least tilt that will do, among those that need no much wider window.
        aim, span = min(_AIM * guess, top), top - bottom + 2 * width
        gaps = np.maximum(tilts - tilts[:, None], _LEAST_DIVISOR)
        spans = np.maximum(span, (np.maximum(rising - tilts * aim - log_slack, 1) / gaps).min(axis=1))
        spans[0] = span
        reach = np.minimum(span, _KERNEL_REACH / (tilts + _LEAST_DIVISOR))  # of the kernel of `epsilon`
        round_off = self._round_off(span / width, _USUAL_LIVE) * np.minimum(reach, 1) * np.sqrt(reach / width)
        errors = rising - tilts * aim + np.log(round_off / delta)
        errors = np.where(spans <= _MOST_WIDENING * span, errors, np.inf)
        pick = int(np.argmax(errors <= max(math.log(_SMALL_ERROR), errors.min() + _NEAR_BEST)))
        self.tilt, self.moments = tilts[pick], moments[:, pick : pick + 1]
        self.first, self.points = math.floor(bottom / width), math.ceil(spans[pick] / width)

    def epsilon(self) -> float:
        size = fft.next_fast_len(self.points, real=True)
        spectra = self._spectra(size)
        tilted = np.roll(fft.irfft(spectra, size), -self.first % size, axis=1)
        log_scale = (self.levels.counts @ self.levels.log_mix(self.moments))[:, 0]
        above = np.arange(size) * self.width
        kernel = -np.expm1(-above) * np.exp(-self.tilt * above)
        live = np.mean(np.abs(spectra).max(axis=0) > _NEGLIGIBLE)
        round_off = self._round_off(size, live) * np.linalg.norm(kernel)
        cut_off = self.levels.longest * max(losses.infinite for losses in self.losses)
        allowed = self.delta * (1 - 2 * _SLACK) - cut_off

        def delta_at(index: int) -> float:
            scale = np.exp(
                np.minimum(log_scale - self.tilt * (self.first + index) * self.width, MAX_EXPONENT)
            )
            return float(np.max(scale * (tilted[:, index:] @ kernel[: size - index] + round_off)))

        low, high = min(max(-self.first, 0), size - 1), size - 1
        if not delta_at(high) <= allowed:
            return math.inf
        if delta_at(low) <= allowed:
            return max((self.first + low) * self.width, 0.0)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if delta_at(middle) <= allowed else (middle, high)
        # Delta is convex in exp(epsilon), so between grid points the chord lies above it.
        share = min((allowed - delta_at(high)) / (delta_at(low) - delta_at(high)), _MOST_SHARE)
        return (self.first + high) * self.width + math.log1p(share * math.expm1(-self.width))

    def _round_off(self, size: float, live: float) -> float:
        """Bounds the Euclidean norm of the error in the tilted masses.

        An FFT has log2(size) stages, each off by under _STAGE_ERROR at each frequency. The errors of a
        product's factors add, and by Parseval the inverse transform's error is no larger in norm. Only
        a share `live` of the frequencies count in full: where the product is negligible, so are the errors
        of all but its few smallest factors.
        """
        factors = self.levels.longest * math.sqrt(2 * live) + min(self.levels.longest + 2, _DROPPED_FACTORS)
        return factors * _STAGE_ERROR * (math.log2(size) + _EXTRA_STAGES)

    def _log_moments(self, tilts: Floats) -> Floats:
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

    def _spectrum(self, knot: int, size: int) -> np.ndarray:
        first, masses, _ = self.losses[knot]
        indices = first + np.arange(len(masses))
        if self.tilt:
            with np.errstate(divide="ignore"):
                masses = np.exp(np.log(masses) + self.tilt * self.width * indices - self.moments[knot])
        else:
            masses = masses * np.exp(-self.moments[knot])
        return fft.rfft(np.bincount(indices % size, masses, size))

    def _spectra(self, size: int) -> np.ndarray:
        """The transform of each group's tilted total loss: the product of its steps' transforms."""
        levels = self.levels
        weights = np.exp(
            np.log(levels.weight) + (self.moments[levels.upper] - levels.log_mix(self.moments))[:, 0]
        )
        starts = np.searchsorted(levels.upper, np.arange(len(self.losses) + 1))
        live = np.arange(size // 2 + 1)
        log_size, angle = np.zeros((2, levels.counts.shape[0], len(live)))
        lower = self._spectrum(len(self.losses) - 1, size)
        for knot in reversed(range(len(self.losses))):
            upper, lower = lower, self._spectrum(max(knot - 1, 0), size)
            block = slice(starts[knot], starts[knot + 1])
            mixed = lower[live] + weights[block, None] * (upper[live] - lower[live])
            counts = levels.dense_counts(block.start, block.stop)
            log_size += counts @ np.log(mixed.real**2 + mixed.imag**2 + TINY) / 2
            angle += counts @ np.arctan2(mixed.imag, mixed.real)
            # No factor exceeds 1, so a frequency that is far below round-off stays there.
            keep = log_size.max(axis=0) > math.log(_NEGLIGIBLE)
            if keep.mean() < _COMPACT_BELOW:
                live, log_size, angle = live[keep], log_size[:, keep], angle[:, keep]
        spectra = np.zeros((len(log_size), size // 2 + 1), complex)
        spectra[:, live] = np.exp(log_size + 1j * angle)
        return spectra
