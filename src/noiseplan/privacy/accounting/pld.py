"""Composes privacy loss distributions of one run or several, on a grid fitted to the answer.

Three things could make an FFT understate delta, and each is bounded and added to it: mass cut off a
step's tail, mass that wraps around the window, and round-off. Everything else only affects tightness.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy import fft, sparse

from noiseplan.privacy.accounting.levels import Levels, Stage
from noiseplan.privacy.accounting.losses import (
    MAX_EXPONENT,
    gaussian_losses,
    gaussian_range,
    zcdp_losses,
    zcdp_reach,
)
from noiseplan.privacy.accounting.spectra import NEGLIGIBLE, Groups, fft_error
from noiseplan.privacy.checks import Floats

# The bound rests on these.
# Tilting errs by a relative 1e-13 for each mass, so by 1e-6 over the most steps: well inside the slack.
_SLACK = 1e-4  # the share of delta given to each of: cut tails, the window, relative round-off
_MOST_CELL_TILT = 200  # across one grid cell; at 370 the kernel's norm underflows, and round-off goes unpaid

# These keep floats finite. Each errs upwards, or by far less than the round-off that is allowed for.
MIN_DELTA, MAX_SELECTION_RHO = 1e-30, 200.0  # beyond these, only the closed forms are used
_LEAST_SELECTION_RHO = 1e-24  # a smaller charge is raised to this, so that `zcdp_losses` finds its root
_LEAST_DIVISOR = 1e-100  # for a tilt, or a gap between two, of zero
_MOST_SHARE = 1 - 1e-9  # of a grid cell, which keeps a logarithm finite where the cell is wide

# These only trade tightness against time: any values give a bound.
_MAX_POINTS = 2**21  # of one grid: 16 MiB for each array
_LEAST_WORK, _STEPS_PER_WORK, _MOST_WORK = 1e4, 20, 5e4  # points in all grids, times the tolerance
_SPARE_GRIDS = 4  # the work that is not a knot's or a group's
_ATTEMPTS, _REMOVING_EXCESS, _ADDING_EXCESS = 4, 1.25, 4  # grids to try, and how far each may overrun
_CURVE_EXCESS = 16  # how far the grid for adding may overrun in a curve, which cannot do without it
_TILTS, _FALL_STRIDE = np.geomspace(0.1, 1e4, 40), 3  # in units of 1 / guess; the lower tail needs fewer
_AIM = 0.9  # the answer is a little below the guess, which is an earlier bound
_KERNEL_REACH, _USUAL_LIVE = 0.6, 0.1  # in units of 1 / tilt, and a share: they predict the round-off
_MOST_WIDENING = 2  # of the window, for the sake of a tilt
_SMALL_ERROR, _NEAR_BEST = 3e-3, 0.5  # a tilt will do at this share of delta, or this near the best in log


def pld_epsilons(
    stages: Sequence[Stage], delta: float, selection_rho: float, guess: float, tolerance: float, adding: float
) -> tuple[float, float]:
    """Bounds for removing and for adding a record in the worst groups; infinite where none is found.

    They are about `tolerance` loose if `guess` is near the answer. `adding` is a bound already known for
    adding a record, which is improved only if it is the larger of the two.
    """
    if not (fitted := _fit(stages, delta, selection_rho, guess, tolerance)):
        return math.inf, adding
    removed, reverse, most = fitted
    removing = removed.epsilon()
    if adding > removing and (added := _Sum(reverse, delta, guess)).points <= _ADDING_EXCESS * most:
        adding = min(adding, added.epsilon())
    return removing, adding


def pld_curve(
    stages: Sequence[Stage], delta: float, selection_rho: float, guess: float, tolerance: float
) -> tuple[Floats, Floats]:
    """Epsilons from zero up, and deltas that hold in both directions; none if no grid is found.

    The grid is the one fitted to `delta`, so the curve is loose far below that.
    """
    if fitted := _fit(stages, delta, selection_rho, guess, tolerance):
        removed, reverse, most = fitted
        if (added := _Sum(reverse, delta, guess)).points <= _CURVE_EXCESS * most:
            indices = np.arange(max(removed.first, 0), removed.first + removed.points)
            return indices * removed.width, np.maximum(removed.deltas(indices), added.deltas(indices))
    return np.zeros(0), np.zeros(0)


def _fit(
    stages: Sequence[Stage], delta: float, selection_rho: float, guess: float, tolerance: float
) -> tuple["_Sum", list[Groups], float] | None:
    """The sum for removing a record, the losses for adding one, and the points that a grid should have."""
    if delta < MIN_DELTA or selection_rho > MAX_SELECTION_RHO:
        return None
    runs = [levels for levels, _ in stages]
    if selection_rho:
        selection_rho = max(selection_rho, _LEAST_SELECTION_RHO)
        runs[-1] = _with_one_more_step(runs[-1])
    steps = sum(levels.longest for levels in runs)
    tail = _SLACK * delta / steps
    # Rounding adds about width^2 / 6 to a step's variance, and at most width to its loss. Epsilon grows by
    # about slope / 2 for each unit of variance, as a Gaussian's does.
    slope = 1 + 2 * (2 - math.log(delta)) / guess
    width = max(math.sqrt(12 * tolerance * guess / (slope * steps)), tolerance * guess / steps)
    # Past this many points in all grids together, the grid gets coarser instead of the answer slower.
    work = min(_LEAST_WORK + sum(each.counts.data.sum() for each in runs) / _STEPS_PER_WORK, _MOST_WORK)
    grids = max(len(levels.knots) + levels.counts.shape[0] for levels in runs) + _SPARE_GRIDS
    most = min(_MAX_POINTS, work / tolerance / grids)
    ranges = [gaussian_range(levels.knots[-1], rate, tail) for levels, rate in stages]
    width = max(width, *((high - low) / most for low, high in ranges))
    width = max(width, 2 * zcdp_reach(selection_rho, tail) / most)
    for _ in range(_ATTEMPTS):
        pairs = [[gaussian_losses(mu, rate, width, tail) for mu in levels.knots] for levels, rate in stages]
        if selection_rho:
            symmetric = zcdp_losses(selection_rho, width, tail)
            pairs[-1].append((symmetric, symmetric))
        removing, adding = (
            [
                Groups([pair[side] for pair in run], levels, width)
                for run, levels in zip(pairs, runs, strict=True)
            ]
            for side in (0, 1)
        )
        total = _Sum(removing, delta, guess)
        if total.points <= _REMOVING_EXCESS * most:
            return total, adding, most
        width *= total.points / most
    return None


def _with_one_more_step(levels: Levels) -> Levels:
    """Every group gets one step at a knot past the last."""
    counts = sparse.hstack(
        [levels.counts, sparse.csc_array(np.ones((levels.counts.shape[0], 1)))], format="csc"
    )
    upper, weight = np.append(levels.upper, len(levels.knots)), np.append(levels.weight, 1.0)
    return replace(levels, upper=upper, weight=weight, counts=counts)


class _Sum:
    """The total loss of a record that is in one group of each run."""

    def __init__(self, runs: list[Groups], delta: float, guess: float) -> None:
        width = float(runs[0].width)
        self.runs, self.width, self.delta = runs, width, delta
        self.cut_off = sum(run.cut_off for run in runs)
        rates = _TILTS / guess
        tilts, falls = np.append(0, rates), rates[::_FALL_STRIDE]
        moments = [run.log_moments(np.concatenate([tilts, -falls])) for run in runs]
        totals = [run.log_totals(each).max(axis=0) for run, each in zip(runs, moments, strict=True)]
        worst = np.sum(totals, axis=0)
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
        reach = np.minimum(span, _KERNEL_REACH / (tilts + _LEAST_DIVISOR))  # of `_kernel`
        in_masses = sum(run.round_off(span / width, _USUAL_LIVE) for run in runs)
        round_off = in_masses * np.minimum(reach, 1) * np.sqrt(reach / width)
        errors = rising - tilts * aim + np.log(round_off / delta)
        usable = (spans <= _MOST_WIDENING * span) & (tilts * width <= _MOST_CELL_TILT)
        errors = np.where(usable, errors, np.inf)
        pick = int(np.argmax(errors <= max(math.log(_SMALL_ERROR), errors.min() + _NEAR_BEST)))
        self.tilt, self.moments = tilts[pick], [each[:, pick : pick + 1] for each in moments]
        self.first, self.points = math.floor(bottom / width), math.ceil(spans[pick] / width)

    def epsilon(self) -> float:
        if len(self.runs) == 1:
            size, delta_at = self._one_run()
        else:
            size, delta_at = self.points, self._backwards().item
        allowed = self.delta * (1 - 2 * _SLACK) - self.cut_off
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

    def deltas(self, indices: NDArray[np.intp]) -> Floats:
        """Upper bounds on delta at epsilon = indices * width, with all that `epsilon` allows for."""
        found = np.minimum.accumulate(self._backwards() * (1 + _SLACK) + _SLACK * self.delta + self.cut_off)
        inside = np.clip(indices - self.first, 0, self.points - 1)  # delta only falls as epsilon grows
        return np.where(indices < self.first, 1, np.minimum(found[inside], 1))

    def _kernel(self, size: int) -> Floats:
        """What a tilted mass adds to delta, by how far it lies above epsilon."""
        above = np.arange(size) * self.width
        return -np.expm1(-above) * np.exp(-self.tilt * above)

    def _untilt(self, log_scale: Floats | float, index: NDArray[np.intp] | int) -> Floats:
        return np.exp(np.minimum(log_scale - self.tilt * (self.first + index) * self.width, MAX_EXPONENT))

    def _transformed(self, run: int, size: int) -> tuple[np.ndarray, Floats, float]:
        """Each group's spectrum, the log of what tilting divided it by, and the round-off in its masses."""
        groups, moments = self.runs[run], self.moments[run]
        spectra = groups.spectra(size, self.tilt, moments)
        live = np.mean(np.abs(spectra).max(axis=0) > NEGLIGIBLE)
        return spectra, groups.log_totals(moments)[:, 0], groups.round_off(size, live)

    def _one_run(self) -> tuple[int, Callable[[int], float]]:
        """The points of the window, and the worst group's delta at any one of them."""
        size = fft.next_fast_len(self.points, real=True)
        spectra, log_scale, round_off = self._transformed(0, size)
        tilted = np.roll(fft.irfft(spectra, size), -self.first % size, axis=1)
        kernel = self._kernel(size)
        round_off *= float(np.linalg.norm(kernel))

        def delta_at(index: int) -> float:
            sums = tilted[:, index:] @ kernel[: size - index] + round_off
            return float(np.max(self._untilt(log_scale, index) * sums))

        return size, delta_at

    def _backwards(self) -> Floats:
        """Delta at every point of the window, for the worst group of each run.

        It starts from the curve of no run, and puts one run in front at a time: delta(epsilon) becomes the
        largest E[delta(epsilon - loss)] among that run's groups. See "Groups" in docs/ledger.md.
        """
        size = fft.next_fast_len(2 * self.points, real=True)  # so that no loss below epsilon wraps above it
        curve, log_scale = np.zeros(size), 0.0
        curve[-np.arange(self.points)] = self._kernel(self.points)
        for run in range(len(self.runs)):
            spectra, log_scales, round_off = self._transformed(run, size)
            error = (round_off + 2 * fft_error(size)) * np.linalg.norm(curve)
            shares = np.exp(log_scales - log_scales.max())[:, None]
            curve = (shares * fft.irfft(spectra * fft.rfft(curve), size)).max(axis=0) + error
            log_scale += log_scales.max()
        window = np.arange(self.points)
        return self._untilt(log_scale, window) * curve[(self.first + window) % size]
