import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from noiseplan import AnyBatches, Budget, FixedOrder, NoiseplanError, Poisson, certify
from noiseplan.privacy.calibration import calibrate

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning:noiseplan")

ANY = AnyBatches(batch_size=1)
FIXED = FixedOrder(batch_size=10, records=75)
POISSON = Poisson(batch_size=500, records=50_000)


@pytest.mark.parametrize(
    ("shape", "floor", "budget", "charges"),
    [
        ([1, 3], 0, Budget(rho=1), [0.25, 0.75]),
        ([1e-300, 3e-300], 0.1, Budget(rho=1), [0.25, 0.75]),
        ([0, 1], 0.1, Budget(rho=1), [0.1, 0.9]),
        ([1, 10, 30], 0.2, Budget(rho=1), [0.2, 0.2, 0.6]),
        ([1, 3], 0, Budget(rho=1, selection_rho=0.2), [0.2, 0.6]),
        (range(1, 81), 0.3 / 80, Budget(rho=0.3), [0.3 / 80] * 80),
        (range(1, 11), 0.1, Budget(rho=1, selection_rho=0), [0.1] * 10),
        (range(1, 4), 0.1 / 3, Budget(rho=100.1, selection_rho=100), [0.1 / 3] * 3),
    ],
)
def test_rho_budgets_are_exact(shape, floor, budget, charges):
    np.testing.assert_allclose(2 / calibrate(shape, ANY, budget, floor=floor) ** 2, charges, rtol=1e-11)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.floats(1e-6, 1), min_size=1, max_size=40),
    st.sampled_from([ANY, FIXED]),
    st.floats(1e-4, 1e3),
    st.floats(0, 1),
)
def test_any_shape_spends_a_rho_budget_with_one_scale(shape, sampling, rho, floor_share):
    floor = floor_share * rho / math.ceil(len(shape) / sampling.period(1))
    sigmas = calibrate(shape, sampling, Budget(rho=rho), floor=floor)
    charges = sampling.unit_charge / sigmas**2
    assert rho * (1 - 1e-12) <= certify(sigmas, sampling).rho <= rho * (1 + 1e-13)
    np.testing.assert_allclose(
        charges, np.maximum(floor, (charges / shape).min() * np.array(shape)), rtol=1e-12
    )


@pytest.mark.parametrize(
    ("sampling", "budget", "bands", "floor"),
    [
        (ANY, Budget(epsilon=2, delta=1e-5), 1, 0),
        (ANY, Budget(epsilon=1e-3, delta=0.01), 1, 0),
        (FIXED, Budget(epsilon=1000, delta=1e-300), 7, 0),
        (FIXED, Budget(epsilon=2, delta=1e-5, selection_rho=0.05), 3, 1e-4),
        (POISSON, Budget(epsilon=2, delta=1e-5), 1, 0.4),
        (POISSON, Budget(epsilon=2, delta=1e-5), 17, 0),
        (POISSON, Budget(epsilon=2, delta=1e-5), 100, 0),
        (POISSON, Budget(epsilon=0.01, delta=1e-5), 1, 0),
        (POISSON, Budget(epsilon=1000, delta=1e-5), 1, 0),
        (POISSON, Budget(epsilon=3, delta=1e-100), 1, 0),
        (POISSON, Budget(epsilon=1, delta=1e-6, selection_rho=0.01), 4, 0),
    ],
)
def test_epsilon_budgets_are_spent_but_never_exceeded(sampling, budget, bands, floor):
    steps = np.arange(200)
    shape = (1 + steps / 100) * (3 + np.sin(steps % bands + steps / 50))
    sigmas = calibrate(shape, sampling, budget, floor=floor, bands=bands)
    spent = certify(sigmas, sampling, budget.delta, bands=bands, selection_rho=budget.selection_rho).epsilon
    charges = sampling.unit_charge / sigmas**2
    assert 0.995 * budget.epsilon <= spent <= budget.epsilon
    np.testing.assert_allclose(charges, np.maximum(floor, (charges / shape).min() * shape), rtol=1e-12)


@pytest.mark.parametrize("sampling", [FIXED, POISSON])
def test_floors_that_use_up_an_epsilon_budget_are_feasible(sampling):
    budget = Budget(epsilon=certify([2.0] * 50, sampling, 1e-5).epsilon, delta=1e-5)
    np.testing.assert_allclose(calibrate(range(1, 51), sampling, budget, floor=0.125), 2, rtol=1e-12)


@pytest.mark.parametrize(
    ("shape", "sampling", "budget", "floor", "message"),
    [
        ([1, 2], ANY, Budget(rho=1), 0.5000001, "floor .* exceeds the budget"),
        ([1] * 100, POISSON, Budget(epsilon=1, delta=1e-5), 3, "floor .* exceeds the budget"),
        ([1, 2], POISSON, Budget(epsilon=1, delta=1e-5), 1e300, "floor .* exceeds the budget"),
        ([1, 2], POISSON, Budget(epsilon=1, delta=1e-5, selection_rho=1), 0, "selection_rho 1 alone"),
        ([1, 2], POISSON, Budget(rho=1), 0, r"Use Budget\(epsilon"),
        ([1, 2], ANY, Budget(rho=1e300), 0, "Lower the budget"),
        ([1, 2], POISSON, Budget(epsilon=1, delta=0.5), 0, "delta is well below"),
        ([1, 2], ANY, Budget(rho=1e-300), 0, "needs multipliers above"),
        ([0, 1], ANY, Budget(rho=1), 0, "infinite noise"),
        ([0, 0], ANY, Budget(rho=1), 0.1, "above zero"),
        ([1, math.nan], ANY, Budget(rho=1), 0, "finite"),
        ([1, -1], ANY, Budget(rho=1), 0, "negative"),
        ([1, 2], ANY, Budget(rho=1), math.nan, "floor must be"),
        ([1, 2], ANY, 1.0, 0, "budget must be"),
    ],
)
def test_impossible_requests(shape, sampling, budget, floor, message):
    with pytest.raises(NoiseplanError, match=message):
        calibrate(shape, sampling, budget, floor=floor)


@pytest.mark.parametrize("epsilon", [5e-324, 1e-300, 1e-12, 1e-8])
@pytest.mark.parametrize("delta", [1e-5, 1e-2])
def test_an_epsilon_far_below_delta_gets_the_noise_of_epsilon_zero(epsilon, delta):
    """At epsilon 0, one step's delta is its total variation: rate * erf(1 / (sigma sqrt(8)))."""
    sampling = Poisson(batch_size=1, records=10)
    (sigma,) = calibrate([1], sampling, Budget(epsilon=epsilon, delta=delta))
    assert 0.95 * delta < 0.1 * math.erf(1 / (sigma * math.sqrt(8))) <= delta
    assert certify([sigma], sampling, delta).epsilon == 0
