import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

import noiseplan as npl
from noiseplan.allocate.response import Paths
from noiseplan.allocate.schedules.mirror_descent import descend, gap
from noiseplan.allocate.schedules.square_root import square_root_charges, square_root_noise
from noiseplan.allocate.spending import Spending
from noiseplan.descriptions.problem import problem_of

EPSILON = npl.Budget(epsilon=2, delta=1e-5)
GAINS = np.array([0, 0.2, 1, 3, 0.5, 9, 2, 6])
SPENDINGS = {
    "any batches": lambda: Spending(npl.AnyBatches(batch_size=4), npl.Budget(rho=1), 8, 0.03),
    "fixed order": lambda: Spending(npl.FixedOrder(batch_size=4, records=13), npl.Budget(rho=1), 8, 0.1),
    "poisson": lambda: Spending(npl.Poisson(batch_size=10, records=100), EPSILON, 8, 0.1),
    "poisson groups": lambda: Spending(npl.Poisson(batch_size=10, records=100), EPSILON, 8, 0.05, bands=3),
}


def general_optimum(spending):
    def cost(charges):
        rate = spending.sampling.rate * spending.bands if isinstance(spending.sampling, npl.Poisson) else None
        return np.log1p(rate**2 * np.expm1(2 * charges)) if rate else charges

    period, start = spending.sampling.period(spending.bands), spending.charges(spending.uniform)
    total = cost(start)[::period].sum()
    spare = {
        "type": "ineq",
        "fun": lambda q: [1 - cost(q)[group::period].sum() / total for group in range(period)],
    }
    bounds = [(spending.floor, 5)] * 8
    return minimize(lambda q: np.log(GAINS @ (1 / q)), start, bounds=bounds, constraints=spare, tol=1e-13).x


@pytest.mark.parametrize("name", SPENDINGS)
def test_the_rule_and_mirror_descent_match_a_general_solver(name):
    spending = SPENDINGS[name]()
    expected = general_optimum(spending)
    assert square_root_charges(GAINS, spending) == pytest.approx(expected, rel=1e-4)
    model = problem_of(npl.Linear(np.ones(8), GAINS**0.5)).unsimulated
    assert spending.bought(descend(model, spending, Paths(0, 1), False)[-1]) == pytest.approx(
        expected, rel=1e-4
    )


def test_the_gap_is_what_the_best_move_gains():
    spending = Spending(npl.AnyBatches(batch_size=1), npl.Budget(rho=1), 2, 0.1)
    assert gap(np.array([0.5, 0.5]), np.array([-2 / 9, -2]), spending) == pytest.approx(0.4 * 16 / 9)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.floats(0, 1e12), min_size=1, max_size=12), st.integers(1, 5), st.floats(1e-9, 1))
def test_filling_spends_each_group_and_respects_the_floor(weights, epoch, share):
    steps = len(weights)
    floor = share / -(-steps // epoch)
    costs = Spending(npl.FixedOrder(batch_size=1, records=epoch), npl.Budget(rho=1), steps, floor).fill(
        np.array(weights)
    )
    assert costs.min() >= floor
    assert [costs[group::epoch].sum() for group in range(min(epoch, steps))] == pytest.approx(
        [1] * min(epoch, steps)
    )


def test_under_the_real_accountant_a_poisson_schedule_is_no_worse_than_uniform():
    spending = Spending(npl.Poisson(batch_size=1, records=1000), npl.Budget(epsilon=1, delta=1e-5), 200, 1e-3)
    gains = np.linspace(1, 3, 200)
    untempered = spending.noise(square_root_charges(gains, spending))
    found, plain, uniform = (
        gains @ noise.multipliers**2
        for noise in (square_root_noise(gains, spending), untempered, spending.uniform)
    )
    assert found <= uniform
    assert found < plain
