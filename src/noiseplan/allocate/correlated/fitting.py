"""Correlated noise fitted to a factor of G: the number of bands, the strategy and the timing."""

from dataclasses import replace
from functools import cache, reduce
from itertools import takewhile

import numpy as np
from scipy import linalg, ndimage

from noiseplan.allocate.correlated.banded import Bands, optimise_bands
from noiseplan.allocate.correlated.toeplitz import (
    fit_coefficients,
    inverse_row_squares,
    power_spectrum,
    solve_transposed,
)
from noiseplan.allocate.response import Array, Noise, column_blocks
from noiseplan.allocate.spending import Spending
from noiseplan.errors import NoiseplanError
from noiseplan.privacy.strategy import Strategy

DENSE_STEPS = 1_024
"""Runs up to this length get a free entry in every band; longer ones get a Toeplitz strategy."""
MAX_CHOSEN_BANDS = 512
DENSE_WIDTH, LONG_WIDTH = 1_024, 20
ITERATIONS = 50
MEASURED_SHARES = (0.3, 0.7)
RIDGE = 1e-6


def factor_width(steps: int) -> int:
    return DENSE_WIDTH if steps <= DENSE_STEPS else LONG_WIDTH


def band_choices(spending: Spending, most: int) -> list[int]:
    """The band counts worth trying, in rising order."""
    most = min(most, spending.sampling.max_separation, spending.steps, MAX_CHOSEN_BANDS)
    if most < 2:
        return []
    if not spending.sampling.is_amplified:
        return [most]  # With no amplification to lose, more bands only help.
    return sorted({min(2**power, most) for power in range(1, most.bit_length() + 1)})


def predicted_error(factor: Array, noise: Noise) -> float:
    """tr(G S S^T) for G = factor factor^T and S = diag(multipliers) C^-1."""
    return sum(_block_error(block, noise) for block in column_blocks(factor))


def _block_error(factor: Array, noise: Noise) -> float:
    vectors, strategy = factor * noise.multipliers[:, None], noise.correlation
    if strategy and strategy.is_toeplitz:
        vectors = solve_transposed(strategy.values, vectors)
    elif strategy:
        vectors = linalg.solve_triangular(strategy.sparse().toarray(), vectors, trans="T", lower=True)
    return float(np.vdot(vectors, vectors))


def step_variances(noise: Noise) -> Array:
    """The diagonal of S S^T. Noise that cancels over the run is larger in each single step."""
    squares, strategy = noise.multipliers**2, noise.correlation
    if not strategy:
        return squares
    if strategy.is_toeplitz:
        return squares * inverse_row_squares(strategy.values, strategy.steps)
    inverse = linalg.solve_triangular(strategy.sparse().toarray(), np.eye(strategy.steps), lower=True)
    return squares * (inverse**2).sum(1)


class Correlator:
    def __init__(self, spending: Spending, choices: list[int]) -> None:
        self._choices = choices
        self._spending = cache(spending.with_bands)

    def affords(self, bands: int) -> bool:
        """Under Poisson sampling more bands mean smaller charges, which may not clear the floor."""
        try:
            return bool(self._spending(bands).uniform)
        except NoiseplanError:
            return False

    def fit(self, factor: Array) -> Noise:
        factor = _narrowed(factor)
        noise = self._stationary(factor)
        return self._dense(factor, noise) if len(factor) <= DENSE_STEPS else self._timed(factor, noise)

    def fit_measured(self, factors: Array, prior: Array, prior_fit: Noise) -> Noise | None:
        """Fit to half of the probes, shrunk toward the prior as far as the other half advises.

        None if no such fit beats `prior_fit` on the other half.
        """
        fitting, held_out = map(_narrowed, halves(factors))
        scales = [predicted_error(factor, prior_fit) for factor in (fitting, prior)]
        if not 0 < scales[0] < np.inf:
            return None
        best, least = None, predicted_error(held_out, prior_fit)
        for share in MEASURED_SHARES:
            blend = [fitting * (share / scales[0]) ** 0.5, prior * ((1 - share) / scales[1]) ** 0.5]
            noise = self.fit(np.hstack(blend))
            if (error := predicted_error(held_out, noise)) >= least:
                break
            best, least = noise, error
        return best

    def _stationary(self, factor: Array) -> Noise:
        """The best Toeplitz strategy at equal multipliers. More bands cancel more, and amplify less."""
        power, tried = power_spectrum(factor), []
        for bands in takewhile(self.affords, self._choices):
            strategy = Strategy.toeplitz(fit_coefficients(power, bands), len(factor))
            noise = replace(self._spending(bands).uniform, correlation=strategy)
            tried.append((predicted_error(factor, noise), noise))
            if len(tried) > 1 and tried[-1][0] > tried[-2][0]:
                break
        return min(tried, key=lambda pair: pair[0])[1]

    def _dense(self, factor: Array, stationary: Noise) -> Noise:
        spending, gram = self._spending(stationary.bands), factor @ factor.T
        gram += RIDGE * np.diag(gram.diagonal())  # Keeps C^-1 bounded where G has low rank.
        coefficients = stationary.correlation.values if stationary.correlation else np.ones(1)
        start = Bands(np.repeat(coefficients[:, None], len(gram), 1), spending.charges(stationary))
        found = optimise_bands(gram, spending, start, ITERATIONS)
        return better(factor, stationary, spending.noise(found.charges, Strategy.banded(found.diagonals)))

    def _timed(self, factor: Array, stationary: Noise) -> Noise:
        """The square-root rule on what is left of each step, smoothed: a jump would undo the cancelling."""
        strategy, spending = stationary.correlation, self._spending(stationary.bands)
        left = (solve_transposed(strategy.values, b) if strategy else b for b in column_blocks(factor))
        smooth: Array = reduce(np.add, ((block**2).sum(1) for block in left))
        for _ in range(2):
            smooth = ndimage.uniform_filter1d(smooth, max(4 * stationary.bands, len(factor) // 50))
        power = 0.5 if spending.amplified_rate is None else 0.25
        schedule = np.maximum(smooth / smooth.mean(), 1e-4) ** power
        return better(factor, stationary, spending.noise(schedule, strategy))


def better(factor: Array, *noises: Noise) -> Noise:
    return min(noises, key=lambda noise: predicted_error(factor, noise))


def halves(factors: Array) -> list[Array]:
    """From (probes, steps, width), two factors of G that share no probes."""
    return [np.hstack(list(half)) for half in np.array_split(factors, 2)]


def _narrowed(factor: Array) -> Array:
    """A factor of the same G with no more columns than steps."""
    if factor.shape[1] <= len(factor):
        return factor
    values, axes = linalg.eigh(factor @ factor.T)
    return axes * np.sqrt(values.clip(min=0))
