"""Banded Toeplitz strategies, fitted in the frequency domain with no steps-by-steps array."""

from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, signal
from scipy.optimize import minimize

from noiseplan.allocate.response import LONG_RUN, Array

POINTS_PER_BAND = 32
ITERATIONS = 200
NEGLIGIBLE_ECHO = 1e-13


def power_spectrum(factor: Array) -> Array:
    """The spectrum of G, summed over the columns of its factor, from frequency 0 to pi."""
    length = 2 * fft.next_fast_len(max(len(factor), 512))
    power = sum(np.abs(fft.rfft(column, length)) ** 2 for column in factor.T) * 2 / length
    power[[0, -1]] /= 2
    return power


def fit_coefficients(power: Array, bands: int) -> Array:
    """The coefficients with the least error at equal multipliers, leaving aside the ends of the run."""
    length = 2 * min(len(power) - 1, fft.next_fast_len(POINTS_PER_BAND * bands))
    # The response of a short filter is smooth, so neighbouring frequencies can be pooled.
    pooled = np.bincount(np.linspace(0, length // 2, len(power)).round().astype(int), power)
    ends = np.ones(len(pooled))
    ends[[0, -1]] = 2

    def objective(coefficients: Array) -> tuple[float, Array]:
        response = fft.rfft(coefficients, length)
        strength = np.abs(response) ** 2 + 1e-12
        error, norm = (pooled / strength).sum(), coefficients @ coefficients
        slope = -length * fft.irfft(ends * pooled * response / strength**2, length)[:bands]
        return np.log(error * norm), slope / error + 2 * coefficients / norm

    lags = np.arange(1, bands)
    start = np.cumprod(np.append(1, 1 - 0.5 / lags))  # The square root of a running sum.
    found = minimize(objective, start, jac=True, method="L-BFGS-B", options={"maxiter": ITERATIONS})
    return _minimum_phase(found.x / np.linalg.norm(found.x))


def solve_transposed(coefficients: Array, vectors: Array) -> Array:
    """C^-T vectors, for the Toeplitz C with normalised columns."""
    steps = len(vectors)
    norms, inverse = _inverted(coefficients, steps)
    backward = (vectors * norms[:, None])[::-1]
    if steps > LONG_RUN:
        return np.stack([_convolved(column, inverse) for column in backward.T]).T[::-1]
    return signal.fftconvolve(backward, inverse[:, None], axes=0)[:steps][::-1]


def _convolved(values: Array, taps: Array) -> Array:
    """By overlap-save. SciPy's `oaconvolve` picks blocks too long for the processor's cache."""
    overlap = len(taps) - 1
    length = fft.next_fast_len(overlap + min(len(values), max(4096, 3 * overlap)), real=True)
    padded = np.pad(values, (overlap, -len(values) % (length - overlap)))
    windows = sliding_window_view(padded, length)[:: length - overlap]
    return fft.irfft(fft.rfft(windows) * fft.rfft(taps, length), length)[:, overlap:].ravel()[: len(values)]


def inverse_row_squares(coefficients: Array, steps: int) -> Array:
    """The squared norm of each row of C^-1."""
    norms, inverse = _inverted(coefficients, steps)
    return norms**2 * _extended(np.cumsum(inverse**2), steps)


def _inverted(coefficients: Array, steps: int) -> tuple[Array, Array]:
    """C^-1 is diag(norms) times the Toeplitz matrix whose first column starts with `inverse`."""
    norms = _extended(np.sqrt(np.cumsum(coefficients**2)), steps)[::-1]
    return norms, _impulse_response(tuple(coefficients), steps)


def _extended(values: Array, length: int) -> Array:
    return np.pad(values[:length], (0, max(0, length - len(values))), "edge")


@lru_cache(maxsize=1)
def _impulse_response(coefficients: tuple[float, ...], steps: int) -> Array:
    """A long run's is cut where it has died out, so that convolving with it takes short transforms."""
    impulse = signal.unit_impulse(steps) + 1e-200  # Denormals are slow.
    response = signal.lfilter([1.0], coefficients, impulse)
    if steps <= LONG_RUN:
        return response
    return response[: np.flatnonzero(~(abs(response) < NEGLIGIBLE_ECHO))[-1] + 1].copy()


def _minimum_phase(coefficients: Array) -> Array:
    """The filter with the same magnitudes whose inverse is stable."""
    length = fft.next_fast_len(max(4096, 64 * len(coefficients))) * 2
    cepstrum = fft.irfft(np.log(np.abs(fft.rfft(coefficients, length)) + 1e-12), length)[: length // 2]
    cepstrum[1:] *= 2
    return fft.irfft(np.exp(fft.rfft(cepstrum, length)), length)[: len(coefficients)]
