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
    Losses,
    gaussian_losses,
    gaussian_range,
    zcdp_losses,
    zcdp_reach,
)
from noiseplan.privacy.checks import Floats

MIN_DELTA, MAX_SELECTION_RHO = 1e-30, 200.0  # beyond these, only the closed forms are used
_SLACK = 1e-4  # the share of delta given to each of: cut tails, the window, relative round-off
_MAX_POINTS = 2**21
_NEGLIGIBLE = 1e-22  # a transform's size at a frequency that is dropped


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
        selection_rho = max(selection_rho, 1e-24)
        levels = _with_one_more_step(levels)
    steps = levels.longest
    tail = _SLACK * delta / steps
    # Rounding adds about width^2 / 6 to a step's variance, and at most width to its loss.
    slope = 1 + 2 * (2 - math.log(delta)) / guess
    width = max(math.sqrt(12 * tolerance * guess / (slope * steps)), tolerance * guess / steps)
    # Past this many points in all grids together, the grid gets coarser instead of the answer slower.
    work = min(1e4 + levels.counts.data.sum() / 20, 5e4) / tolerance
    most = min(_MAX_POINTS, work / (len(mus) + levels.counts.shape[0] + 4))
    low, high = gaussian_range(mus[-1], rate, tail)
    width = max(width, (high - low) / most, 2 * zcdp_reach(selection_rho, tail) / most)
    for _ in range(4):
        pairs = [gaussian_losses(mu, rate, width, tail) for mu in mus]
        selection = [zcdp_losses(selection_rho, width, tail)] if selection_rho else []
        total = _Sum([pair[0] for pair in pairs] + selection, levels, width, delta, guess)
        if total.points <= 1.25 * most:
            removing = total.epsilon()
            if adding > removing:
                total = _Sum([pair[1] for pair in pairs] + selection, levels, width, delta, guess)
                adding = min(adding, total.epsilon() if total.points <= 4 * most else math.inf)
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
        rates = np.geomspace(0.1, 1e4, 40) / guess
        tilts, falls = np.append(0, rates), rates[::3]
        moments = self._log_moments(np.concatenate([tilts, -falls]))
        worst = (levels.counts @ levels.log_mix(moments)).max(axis=0)
        rising, falling = worst[: len(tilts)], worst[len(tilts) :]

        # Chernoff bounds: at most _SLACK * delta lies above `top`, and as little below `bottom`.
        log_slack = math.log(_SLACK * delta)
        top = np.min((rising[1:] - log_slack) / rates)
        bottom = min(np.max((log_slack - falling) / falls), top)

        # Weighting a loss x by exp(tilt * x) lifts a far tail clear of round-off. It also magnifies what
        # wraps around, so take the least tilt that will do, among those that need no much wider window.
        aim, span = min(0.9 * guess, top), top - bottom + 2 * width
        gaps = np.maximum(tilts - tilts[:, None], 1e-100)
        spans = np.maximum(span, (np.maximum(rising - tilts * aim - log_slack, 1) / gaps).min(axis=1))
        spans[0] = span
        reach = np.minimum(span, 0.6 / (tilts + 1e-100))  # how far the kernel of `epsilon` extends
        round_off = self._round_off(span / width, 0.1) * np.minimum(reach, 1) * np.sqrt(reach / width)
        errors = np.where(spans <= 2 * span, rising - tilts * aim + np.log(round_off / delta), np.inf)
        pick = int(np.argmax(errors <= max(math.log(3e-3), errors.min() + 0.5)))
        self.tilt, self.moments = tilts[pick], moments[:, pick : pick + 1]
        self.first, self.points = math.floor(bottom / width), math.ceil(spans[pick] / width)

    def epsilon(self) -> float:
        size = fft.next_fast_len(self.points, real=True)
        spectra = self._spectra(size)
        tilted = np.roll(fft.irfft(spectra, size), -self.first % size, axis=1)
        log_scale = (self.levels.counts @ self.levels.log_mix(self.moments))[:, 0]
        above = np.arange(size) * self.width
        kernel = -np.expm1(-above) * np.exp(-self.tilt * above)
        round_off = self._round_off(
            size, np.mean(np.abs(spectra).max(axis=0) > _NEGLIGIBLE)
        ) * np.linalg.norm(kernel)
        cut_off = self.levels.longest * max(losses.infinite for losses in self.losses)
        allowed = self.delta * (1 - 2 * _SLACK) - cut_off

        def delta_at(index: int) -> float:
            scale = np.exp(np.minimum(log_scale - self.tilt * (self.first + index) * self.width, 700))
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
        share = (allowed - delta_at(high)) / (delta_at(low) - delta_at(high))
        return (self.first + high) * self.width + math.log1p(min(share, 1 - 1e-9) * math.expm1(-self.width))

    def _round_off(self, size: float, live: float) -> float:
        """Bounds the Euclidean norm of the error in the tilted masses.

        An FFT of masses that sum to 1 is off by under 1e-15 log2(size) at each frequency. The errors of a
        product's factors add, and by Parseval the inverse transform's error is no larger in norm. Only
        a share `live` of the frequencies count in full: where the product is negligible, so are the errors
        of all but its few smallest factors.
        """
        return (
            (self.levels.longest * math.sqrt(2 * live) + min(self.levels.longest + 2, 20))
            * 1e-15
            * (math.log2(size) + 4)
        )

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
            masses @ np.exp(np.maximum(tilt * grid - peak, -600))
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
            log_size += counts @ np.log(mixed.real**2 + mixed.imag**2 + 1e-300) / 2
            angle += counts @ np.arctan2(mixed.imag, mixed.real)
            # No factor exceeds 1, so a frequency that is far below round-off stays there.
            keep = log_size.max(axis=0) > math.log(_NEGLIGIBLE)
            if keep.mean() < 0.9:
                live, log_size, angle = live[keep], log_size[:, keep], angle[:, keep]
        spectra = np.zeros((len(log_size), size // 2 + 1), complex)
        spectra[:, live] = np.exp(log_size + 1j * angle)
        return spectra
