import tracemalloc

import numpy as np
import pytest
from scipy import signal
from scipy.optimize import approx_fprime

import noiseplan as npl
from noiseplan.allocate.correlated.banded import BandedError, Bands, optimise_bands
from noiseplan.allocate.correlated.fitting import (
    DENSE_STEPS,
    Correlator,
    band_choices,
    predicted_error,
    step_variances,
)
from noiseplan.allocate.correlated.toeplitz import fit_coefficients, power_spectrum
from noiseplan.allocate.response import LONG_RUN, Noise
from noiseplan.allocate.spending import Spending
from noiseplan.privacy.strategy import Strategy

EPSILON = npl.Budget(epsilon=2, delta=1e-5)


def running_sums(steps):
    return np.triu(np.ones((steps, steps)))


def fixed_order(steps, epoch, bands=1):
    return Spending(npl.FixedOrder(batch_size=1, records=epoch), npl.Budget(rho=0.5), steps, 1e-6, bands)


@pytest.mark.parametrize("form", ["identity", "toeplitz", "banded"])
def test_predicted_error_is_the_trace(form):
    rng = np.random.default_rng(0)
    factor, multipliers = rng.normal(size=(15, 4)), rng.uniform(1, 2, 15)
    strategy = {
        "toeplitz": Strategy.toeplitz([1, 0.6, 0.3], 15),
        "banded": Strategy.banded(rng.uniform(1, 2, (3, 15))),
    }.get(form)
    mixing = np.diag(multipliers) @ (np.linalg.inv(strategy.sparse().toarray()) if strategy else np.eye(15))
    expected = np.trace(factor @ factor.T @ mixing @ mixing.T)
    assert predicted_error(factor, Noise(multipliers, strategy)) == pytest.approx(expected)


@pytest.mark.parametrize("poisson", [False, True])
def test_the_gradient_matches_finite_differences(poisson):
    rng = np.random.default_rng(0)
    spending = (
        Spending(npl.Poisson(batch_size=1, records=9), EPSILON, 7, 0.01, 3)
        if poisson
        else fixed_order(7, 3, 3)
    )
    error = BandedError(running_sums(7) @ running_sums(7).T, spending, 3, None)
    point = error.pack(Bands(rng.uniform(0.5, 1, (3, 7)), rng.uniform(0.1, 0.2, 7))) * 1.3
    assert error(point)[1] == pytest.approx(approx_fprime(point, lambda x: error(x)[0]), abs=1e-5)


def test_all_bands_in_one_epoch_reach_the_dual_bound():
    """For any positive v, 2 tr((v^1/2 G v^1/2)^1/2) - sum(v) is below the error of every strategy."""
    steps, factor = 16, running_sums(16)
    weights = np.ones(steps)
    for _ in range(300):
        values, axes = np.linalg.eigh(np.sqrt(np.outer(weights, weights)) * (factor @ factor.T))
        bound, weights = 2 * np.sqrt(values).sum() - weights.sum(), axes**2 @ np.sqrt(values)
    noise = Correlator(fixed_order(steps, steps), [steps]).fit(factor)
    assert bound <= predicted_error(factor, noise) * (1 + 1e-9) < bound * 1.002


def test_timing_and_correlation_together_beat_correlation_alone():
    factor, spending = running_sums(24) * np.linspace(0.1, 1, 24)[:, None] ** 2, fixed_order(24, 4, 4)
    start, errors = Bands(np.eye(4, 1) * np.ones(24), spending.charges(spending.uniform)), []
    for timed in (False, True):
        found = optimise_bands(factor @ factor.T, spending, start, 100, timed)
        errors.append(
            predicted_error(factor, spending.noise(found.charges, Strategy.banded(found.diagonals)))
        )
        assert (np.ptp(found.charges) > 0) == timed
    assert errors[1] < 0.9 * errors[0] < 0.5 * predicted_error(factor, spending.uniform)


def test_two_toeplitz_bands_match_the_closed_form():
    """For a spectrum 1 / |1 - a z|^2, the error follows (1 + c^2)(1 - a c) / ((1 - c^2)(1 + a c))."""
    decay, grid = 0.9, np.linspace(0, 0.99, 9901)
    best = grid[((1 + grid**2) * (1 - decay * grid) / ((1 - grid**2) * (1 + decay * grid))).argmin()]
    first, second = fit_coefficients(power_spectrum(decay ** np.arange(400.0)[::-1, None]), 2)
    assert second / first == pytest.approx(best, abs=5e-3)


def test_a_long_run_gets_a_toeplitz_strategy_with_timing():
    steps = 2 * DENSE_STEPS
    walks = np.random.default_rng(0).normal(size=(steps, 20))[::-1].cumsum(0)[::-1]
    spending = fixed_order(steps, 16)
    noise = Correlator(spending, [16]).fit(walks)
    assert noise.correlation.is_toeplitz
    assert noise.multipliers[0] < noise.multipliers[-1] / 1.5
    assert predicted_error(walks, noise) < predicted_error(walks, spending.uniform) / 10


def test_a_measured_fit_must_win_on_held_out_probes():
    rng, prior = np.random.default_rng(0), running_sums(30)
    correlator = Correlator(fixed_order(30, 5), [5])
    prior_fit = correlator.fit(prior)
    late = (prior * np.geomspace(0.01, 1, 30)[:, None]) @ rng.normal(size=(2, 30, 200))
    fitted = correlator.fit_measured(late, prior, prior_fit)
    assert predicted_error(late[1], fitted) < 0.8 * predicted_error(late[1], prior_fit)
    misleading = np.stack([late[0], prior @ rng.normal(size=(30, 200))])
    assert correlator.fit_measured(misleading, prior, prior_fit) is None


def test_poisson_bands_stop_where_lost_amplification_outweighs_them():
    spending = Spending(npl.Poisson(batch_size=1, records=50), npl.Budget(epsilon=1, delta=1e-5), 100, 1e-6)
    assert band_choices(spending, 1000) == [2, 4, 8, 16, 32, 50]
    assert 2 <= Correlator(spending, band_choices(spending, 1000)).fit(running_sums(100)).bands <= 16


@pytest.mark.parametrize("bands", [2, 64])
def test_a_long_run_is_priced_as_the_recurrence_would_without_copies_of_its_factor(bands):
    steps, generator = LONG_RUN + 1, np.random.default_rng(0)
    factor = np.asfortranarray(generator.normal(size=(steps, 32)).cumsum(0))
    strategy = Strategy.toeplitz(fit_coefficients(power_spectrum(factor), bands), steps)
    noise = Noise(generator.uniform(1, 2, steps), strategy)
    tracemalloc.start()
    error, (_, peak) = predicted_error(factor, noise), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < factor.nbytes
    norms = np.sqrt(np.convolve(np.ones(steps), strategy.values**2)[:steps])[::-1]
    backward = signal.lfilter([1], strategy.values, (factor.T * noise.multipliers * norms)[:, ::-1])
    assert error == pytest.approx((backward**2).sum(), rel=1e-10)
    echo = signal.lfilter([1], strategy.values, signal.unit_impulse(steps) + 1e-200)
    assert np.allclose(step_variances(noise), (noise.multipliers * norms) ** 2 * np.cumsum(echo**2), 1e-10)
