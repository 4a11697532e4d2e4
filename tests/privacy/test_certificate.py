import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant
from dp_accounting.rdp import RdpAccountant
from scipy import integrate, optimize, special

from noiseplan import AnyBatches, FixedOrder, NoiseplanError, Poisson, certify
from noiseplan.privacy.strategy import Strategy

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning:noiseplan")


def poisson(rate):
    rate = Fraction(str(rate))
    return Poisson(batch_size=rate.numerator, records=rate.denominator)


def schedule(phases):
    return np.concatenate([np.full(steps, float(sigma)) for sigma, steps in phases])


def compose(accountant, phases, rate):
    for sigma, steps in phases:
        accountant.compose(PoissonSampledDpEvent(rate, GaussianDpEvent(sigma)), int(steps))
    return accountant


def gaussian_delta(epsilon, mu):
    return special.ndtr(mu / 2 - epsilon / mu) - math.exp(epsilon + special.log_ndtr(-mu / 2 - epsilon / mu))


def solve(delta_at, delta, most=1e4):
    return optimize.brentq(lambda epsilon: delta_at(epsilon) - delta, 0, most, xtol=1e-14)


def random_phases(seed):
    rng = np.random.default_rng(seed)
    sigmas = rng.uniform(0.8, 3) * np.exp(rng.uniform(0, rng.choice([0.03, 0.5]), 6))
    phases = list(zip(sigmas, rng.integers(1, 150, 6), strict=True))
    return phases, round(10 ** rng.uniform(-2, -0.7), 3), 10.0 ** -rng.integers(4, 9)


@pytest.mark.parametrize(
    ("phases", "rate", "delta", "epsilon"),  # from dp-accounting 0.6.0 on a fine grid
    [
        ([(0.8, 1000)], 0.125, 1e-6, 56.726),
        ([(3, 50)], 0.2, 2.0833333e-5, 1.9608),
        ([(1, 1)], 0.00105, 1e-3, 0),
        ([(40, 1000)], 0.01, 1e-5, 0.02097),
        ([(1, 100)], 0.08, 1e-5, 5.6134),
        ([(2, 300), (1, 300), (6, 100)], 0.01, 1e-5, 1.1184),
        ([(6, 100), (1, 300), (2, 300)], 0.01, 1e-5, 1.1184),
        ([(5, 20)], 1, 1e-5, 3.8486),
        ([(sigma, 1) for sigma in np.linspace(0.8, 2.5, 1000)], 0.01, 1e-5, 1.376),
    ],
)
def test_known_answers(phases, rate, delta, epsilon):
    certificate = certify(schedule(phases), poisson(rate), delta=delta)
    assert 0.9998 * epsilon <= certificate.epsilon <= 1.003 * epsilon
    assert certificate.bound == ("gaussian" if rate == 1 else "pld")
    assert (certificate.delta, certificate.rho, certificate.adjacency) == (delta, None, "add-remove")


def inverted_delta(phases, rate, epsilon):
    """Delta on removing a record, with no grid of losses: a Laplace inversion through the saddle point."""
    z = np.linspace(-14, 14, 1401)
    weights = special.softmax(-(z**2) / 2)

    def log_integrand(s):
        total = -s * epsilon - np.log(s * (s + 1))
        for sigma, steps in phases:
            loss = np.log1p(rate * np.expm1(z / sigma - 0.5 / sigma**2))
            total += steps * np.log(np.exp(np.outer(s + 1, loss)) @ weights)
        return total

    tilts = np.geomspace(0.05, 5000, 300)
    with np.errstate(all="ignore"):
        saddle = tilts[np.nanargmin(log_integrand(tilts))]
    values = np.exp(log_integrand(saddle * (1 + 1j * np.arange(500) / 20))).real
    return (values.sum() - values[0] / 2) * saddle / 20 / math.pi


@pytest.mark.parametrize(
    ("phases", "rate", "delta"),
    [
        ([(4, 10_000)], 0.00033, 1.1e-18),  # 0.06721, where Renyi gives 0.14655
        ([(2, 3000), (3, 5000)], 0.01, 1e-25),
        ([(30, 1_000_000)], 0.001, 1e-20),
    ],
)
def test_a_delta_below_the_precision_of_a_plain_fft(phases, rate, delta):
    epsilon = certify(schedule(phases), poisson(rate), delta).epsilon
    assert inverted_delta(phases, rate, epsilon) <= delta < inverted_delta(phases, rate, 0.995 * epsilon)


def test_a_selection_may_not_choose_among_poisson_plans():
    for sampling, limited in ((poisson(0.5), True), (FixedOrder(batch_size=1, records=2), False)):
        assumptions = certify([3, 3], sampling, 1e-5, selection_rho=0.01).assumptions
        assert any("did not choose the multipliers" in line for line in assumptions) == limited


@pytest.mark.parametrize("seed", range(5))
def test_agrees_with_dp_accounting(seed):
    phases, rate, delta = random_phases(seed)
    truth = compose(PLDAccountant(value_discretization_interval=3e-4), phases, rate).get_epsilon(delta)
    assert 0.9998 * truth <= certify(schedule(phases), poisson(rate), delta).epsilon <= 1.005 * truth


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize("seed", [5, 6])
def test_lies_within_the_bounds_of_opacus(seed):
    from opacus.accountants import PRVAccountant

    phases, rate, delta = random_phases(seed)
    accountant = PRVAccountant()
    accountant.history = [(sigma, rate, int(steps)) for sigma, steps in phases]
    upper = accountant.get_epsilon(delta, eps_error=0.01)
    assert upper - 0.021 <= certify(schedule(phases), poisson(rate), delta).epsilon <= upper


@pytest.mark.parametrize(
    ("sigma", "rate", "delta"),
    [
        (1, 0.01, 1e-5),
        (0.05, 0.5, 1e-6),
        (30, 0.3, 1e-12),
        (0.5, 1e-5, 1e-12),
        (2, 0.999, 0.05),
        (1e4, 0.1, 1e-9),
    ],
)
def test_one_step_against_its_closed_form(sigma, rate, delta):
    truth = solve(lambda e: rate * gaussian_delta(math.log1p(math.expm1(e) / rate), 1 / sigma), delta, 600)
    assert truth <= certify([sigma], poisson(rate), delta).epsilon <= 1.005 * truth


def test_a_million_distinct_steps():
    sigmas, rate = np.linspace(20, 40, 1_000_000), 0.02
    mu = rate * math.sqrt(np.expm1(sigmas**-2).sum())  # here the central limit is all but exact
    truth = solve(lambda epsilon: gaussian_delta(epsilon, mu), 1e-6)
    assert truth <= certify(sigmas, poisson(rate), 1e-6).epsilon <= 1.005 * truth


@pytest.mark.parametrize("delta", [1e-40, 1e-300])
def test_falls_back_to_renyi(delta):
    phases = [(1.5, 200), (4, 100)]
    peer = compose(RdpAccountant(list(range(2, 120))), phases, 0.01).get_epsilon(delta)
    certificate = certify(schedule(phases), poisson(0.01), delta)
    assert certificate.bound == "renyi"
    assert peer <= certificate.epsilon <= 1.1 * peer


@pytest.mark.parametrize(
    ("sigmas", "rate", "delta"),
    list(itertools.product([[1e-3] * 3, [1e9] * 50, [1e-3, 1, 1e9]], [1e-7, 0.5, 1], [1e-300, 1e-25, 1e-5])),
)
def test_extremes_are_finite_and_cover_their_worst_step(sigmas, rate, delta):
    epsilon = certify(sigmas, poisson(rate), delta).epsilon
    mu = 1 / min(sigmas)
    assert type(epsilon) is float
    assert 0 <= epsilon < math.inf
    if rate * math.erf(mu / math.sqrt(8)) > delta:  # its total variation alone rules out epsilon 0
        assert epsilon > 0
        assert mu < 1 or rate * gaussian_delta(epsilon - math.log(rate), mu) <= delta


def test_full_batches_are_one_gaussian():
    certificate = certify([2, 4, 4], AnyBatches(batch_size=5), 1e-5)
    truth = solve(lambda epsilon: gaussian_delta(epsilon, math.sqrt(1.5)), 1e-5)
    assert (certificate.rho, certificate.bound, certificate.adjacency) == (0.75, "gaussian", "replace-one")
    assert truth <= certificate.epsilon <= truth * (1 + 1e-8)
    assert certify([2, 4, 4], AnyBatches(batch_size=5)).epsilon is None


@pytest.mark.parametrize("bands", [1, 2, 4])
def test_fixed_order_rho_is_the_sensitivity_of_the_whole_release(bands):
    rng = np.random.default_rng(bands)
    sigmas = rng.uniform(1, 3, 14)
    whitened = Strategy.banded(rng.uniform(0.1, 1, (bands, 14))).sparse().toarray() / sigmas
    worst = max(
        np.sum((whitened[:, slot::4] @ signs) ** 2) / 2
        for slot in range(4)
        for signs in itertools.product([-1, 1], repeat=len(range(slot, 14, 4)))
    )
    assert certify(sigmas, FixedOrder(batch_size=10, records=47), bands=bands).rho == pytest.approx(
        worst, rel=1e-12
    )


@pytest.mark.parametrize("bands", [2, 7, 20])
def test_poisson_bands_take_the_worst_group_at_the_raised_rate(bands):
    sigmas = np.random.default_rng(bands).choice([1.5, 2, 5], 101)
    groups = [certify(sigmas[g::bands], poisson(Fraction(bands, 20)), 1e-5).epsilon for g in range(bands)]
    assert max(groups) > 1.02 * min(groups)
    assert certify(sigmas, poisson(0.05), 1e-5, bands=bands).epsilon == pytest.approx(max(groups), rel=2e-3)


def test_a_selection_charge_is_not_treated_as_gaussian():
    """Randomised response with epsilon 1 is tanh(1/2)-zCDP, and here beats the Gaussian of that charge."""
    rho, truthful, mu, delta = math.tanh(0.5), special.expit(1), 0.1, 0.25
    truth = solve(
        lambda e: truthful * gaussian_delta(e - 1, mu) + (1 - truthful) * gaussian_delta(e + 1, mu), delta
    )
    as_gaussian = solve(lambda epsilon: gaussian_delta(epsilon, math.sqrt(2 * rho + mu**2)), delta)
    certificate = certify([2 / mu], AnyBatches(batch_size=1), delta, selection_rho=rho)
    assert as_gaussian < truth <= certificate.epsilon
    assert certificate.rho == pytest.approx(rho + mu**2 / 2)


@pytest.mark.parametrize("rho", [1e-6, 0.01, 1, 500])
def test_a_selection_charge_costs_between_a_gaussian_and_renyi(rho):
    def peer(accountant):
        return (
            compose(accountant, [(1.2, 200)], 0.02)
            .compose(GaussianDpEvent((2 * rho) ** -0.5))
            .get_epsilon(1e-5)
        )

    epsilon = certify([1.2] * 200, poisson(0.02), 1e-5, selection_rho=rho).epsilon
    low = peer(PLDAccountant(value_discretization_interval=1e-3 if rho < 100 else 0.05))
    assert 0.999 * low <= epsilon <= (1.01 if rho < 200 else 1.2) * peer(RdpAccountant())
    assert rho > 0.01 or epsilon < 1.05 * low


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({"noise_multipliers": [1, bad]}, "step 1") for bad in (math.nan, math.inf, 0, -1, 1e-9)),
        ({"noise_multipliers": []}, "non-empty"),
        ({"noise_multipliers": [[1, 2]]}, "1-D"),
        ({"noise_multipliers": ["1.5"]}, "real numbers"),
        ({"noise_multipliers": np.broadcast_to(1.0, 10_000_001)}, "past the limit"),
        *(({"delta": bad}, "delta") for bad in (None, 0, 1, -0.1, math.nan, "1e-5")),
        ({"sampling": 0.01}, "sampling must be"),
        ({"bands": 0}, "bands"),
        ({"bands": 11}, "at most 10 bands"),
        ({"bands": 11, "sampling": FixedOrder(batch_size=10, records=109)}, "epoch has only 10"),
        ({"bands": 2, "sampling": AnyBatches(batch_size=1)}, "separation"),
        ({"selection_rho": math.nan}, "selection_rho"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(NoiseplanError, match=message):
        certify(**{"noise_multipliers": [1, 2], "sampling": poisson(0.1), "delta": 1e-5} | change)


def log_gaussian_delta(mu, epsilon):
    """By quadrature of a positive function, so nothing cancels."""
    a = epsilon / mu - mu / 2
    area, _ = integrate.quad(
        lambda t: math.exp(-a * t - t * t / 2) * -math.expm1(-mu * t) / mu, 0, 12, epsabs=0, epsrel=1e-13
    )
    return math.log(area * mu / math.sqrt(2 * math.pi)) - a * a / 2


@pytest.mark.parametrize("sigma", [1, 1e4, 0.99e8, 1.01e8, 1e10, 3.5e11, 7e11, 1e12])
def test_the_gaussian_bound_holds_and_is_tight_at_any_noise_and_delta(sigma):
    for delta in np.geomspace(1e-300, 0.3 / sigma, 60):
        epsilon = certify([sigma], FixedOrder(batch_size=1, records=1), delta).epsilon
        assert log_gaussian_delta(1 / sigma, epsilon) <= math.log(delta)
        assert log_gaussian_delta(1 / sigma, epsilon * 0.99) > math.log(delta)


def test_a_number_too_large_for_a_float_is_refused():
    with pytest.raises(NoiseplanError, match="delta must be"):
        certify([1], AnyBatches(batch_size=1), 10**400)
