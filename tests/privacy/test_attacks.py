"""Attack rates, against closed forms, dp-accounting and the best attack itself."""

import copy
import math
import pickle
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism
from scipy.stats import norm

from noiseplan import FixedOrder, NoiseplanError, Poisson, certify, compose
from noiseplan.privacy.certificate import Certificate

RATES = np.array([1e-9, 1e-6, 1e-3, 0.01, 0.1, 0.5, 0.9])
POISSON, FULL = Poisson(batch_size=100, records=1000), FixedOrder(batch_size=10, records=10)


def by_hand(epsilon=None, delta=None, rho=None):
    return Certificate(epsilon, delta, rho, "gaussian", "zero-out", ())


@pytest.mark.parametrize("mu", [1e-6, 0.3, 2, 50])
def test_gaussian_runs_have_the_gaussian_trade_off(mu):
    half = certify([2 / mu] * 2, FULL)
    for certificate in (certify([1 / mu], FULL, 1e-5), compose([half, half])):
        truth = norm.sf(norm.isf(RATES) - mu)
        assert np.all(certificate.attack_rate(RATES) >= truth)
        assert certificate.attack_rate(RATES) == pytest.approx(truth, rel=1e-9)
        assert certificate.advantage == pytest.approx(2 * norm.cdf(mu / 2) - 1, rel=1e-8)
        assert (certificate.attack_rate(0), certificate.attack_rate(1)) == (0, 1)


@pytest.mark.parametrize("rate", [5e-324, 1e-315, 1e-300, 1e-100])
def test_rates_near_underflow_stay_bounds(rate):
    truth = norm.logsf(norm.isf(rate) - 0.3)
    assert math.log(certify([1 / 0.3], FULL).attack_rate(rate)) >= truth
    assert math.log(by_hand(0.3, 0).attack_rate(rate)) >= 0.3 + math.log(rate)


@pytest.mark.parametrize(("sigma", "rate"), [(0.5, 0.1), (2, 0.5), (1, 0.001)])
def test_one_sampled_step_in_both_directions(sigma, rate):
    """The best test is a threshold, for accusing and for clearing alike."""
    certificate = certify([sigma], Poisson(batch_size=round(1000 * rate), records=1000), 1e-5)
    cuts = np.linspace(-6, 6, 61)
    absent, present = norm.sf(cuts), (1 - rate) * norm.sf(cuts) + rate * norm.sf(cuts - 1 / sigma)
    accusing = certificate.attack_rate(absent)
    assert np.all(accusing >= present)
    assert np.all(certificate.attack_rate(1 - present) >= 1 - absent)
    steep = cuts >= 1 / (2 * sigma)  # beyond this, the other direction's curve is the higher
    assert accusing[steep] == pytest.approx(present[steep], rel=0.02)
    assert 1 <= certificate.advantage / (rate * (2 * norm.cdf(0.5 / sigma) - 1)) <= 1.01


def test_a_ledger_against_the_curve_of_dp_accounting():
    total = compose([certify([2] * 41, POISSON, 1e-5, bands=2), certify([5], FULL)])
    peer = from_gaussian_mechanism(2, 1, True, 2e-3, sampling_prob=0.2).self_compose(21)
    epsilons = np.linspace(0, 5, 251)
    deltas = peer.compose(from_gaussian_mechanism(5, 1, True, 2e-3)).get_delta_for_epsilon(epsilons)
    lines = np.exp(epsilons) * RATES[:, None] + deltas, 1 - np.exp(-epsilons) * (1 - RATES[:, None] - deltas)
    assert total.attack_rate(RATES) / np.minimum(*lines).min(axis=1) == pytest.approx(1.009, abs=0.01)
    assert total.advantage == pytest.approx(deltas[0], rel=5e-3)
    assert total.attack_rate(0.01) < by_hand(total.epsilon, total.delta).attack_rate(0.01) / 2


def test_the_likelihood_ratio_attack_on_two_runs_nearly_reaches_the_bound():
    """The attacker knows the group and the gradient, and sees every noisy sum."""
    first, second = np.linspace(0.8, 1.6, 12), np.array([1.0, 3.0] * 6)
    total = compose([certify(first, POISSON, 1e-5), certify(second, POISSON, 1e-5, bands=2)])
    sigmas, rates = np.append(first, second[::2]), np.repeat([0.1, 0.2], [12, 6])
    rng, trials = np.random.default_rng(0), 200_000

    def scores(is_member):
        sums = sigmas * rng.normal(size=(trials, 18)) + is_member * (rng.random((trials, 18)) < rates)
        return np.log1p(rates * np.expm1((sums - 0.5) / sigmas**2)).sum(axis=1)

    absent, present = scores(False), scores(True)
    for rate in (0.01, 0.05, 0.2):
        assert np.mean(present > np.quantile(absent, 1 - rate)) == pytest.approx(
            total.attack_rate(rate), abs=0.005
        )
        assert np.mean(absent < np.quantile(present, rate)) < total.attack_rate(rate)
    assert np.mean(present > 0) - np.mean(absent > 0) == pytest.approx(total.advantage, abs=0.005)


def test_a_selection_is_not_taken_for_a_gaussian():
    """Randomised response at epsilon is (epsilon tanh(epsilon / 2))-zCDP, and beats that Gaussian."""
    lie, rho = 1 / (1 + math.e), math.tanh(0.5)
    assert certify([1 / math.sqrt(2 * rho)], FULL).attack_rate(lie) < 1 - lie
    selected = certify([1e6], FULL, selection_rho=rho), certify([1e3], POISSON, 1e-5, selection_rho=rho)
    for certificate in (*selected, by_hand(rho=rho)):
        assert 1 - lie <= certificate.attack_rate(lie) < 0.85
        assert 1 - 2 * lie <= certificate.advantage < 0.56
        assert np.all(certificate.attack_rate(RATES) >= norm.sf(norm.isf(RATES) - math.sqrt(2 * rho)))


def test_a_certificate_built_by_hand_answers_from_what_it_states():
    certificate = by_hand(math.log(3), 0.01)
    assert certificate.attack_rate([0, 0.1, 0.5, 1]) == pytest.approx([0.01, 0.31, 1 - 0.49 / 3, 1])
    assert certificate.advantage == pytest.approx(0.505)
    assert by_hand(rho=0).attack_rate(0.3) == pytest.approx(0.3)
    for silent in (by_hand(), by_hand(1.0), by_hand(math.inf, 0.1), by_hand(1e6, 0)):
        assert (silent.attack_rate(1e-9), silent.advantage) == (1, 1)
    for broken in (by_hand(math.nan, 0.1), by_hand(1, -0.1), by_hand(rho=-1)):
        with pytest.raises(NoiseplanError, match="The certificate's"):
            broken.attack_rate(0.1)


def test_copies_keep_the_curve_and_it_is_no_field():
    certificate = certify([2] * 10, POISSON, 1e-5)
    rate, stated = certificate.attack_rate(0.01), Certificate(**asdict(certificate))
    assert list(vars(certificate)) == ["epsilon", "delta", "rho", "bound", "adjacency", "assumptions"]
    assert (stated, hash(stated), repr(stated)) == (certificate, hash(certificate), repr(certificate))
    assert rate < stated.attack_rate(0.01) < replace(certificate, epsilon=3).attack_rate(0.01)
    for twin in (pickle.loads(pickle.dumps(certificate)), copy.deepcopy(certificate), copy.copy(certificate)):
        assert (twin, vars(twin), twin.attack_rate(0.01)) == (certificate, vars(certificate), rate)


def test_certificates_that_the_first_release_pickled():
    folder = Path(__file__).parent / "samples"
    plan = pickle.loads((folder / "pickled" / "poisson-banded.pickle").read_bytes())
    again = certify(plan.noise_multipliers, plan.sampling, plan.delta, bands=plan.bands)
    assert plan.certificate.attack_rate(0.01) == pytest.approx(again.attack_rate(0.01))
    alone = pickle.loads((folder / "certificate.pickle").read_bytes())
    assert alone.attack_rate(0.01) == pytest.approx(math.exp(alone.epsilon) * 0.01 + alone.delta)


@pytest.mark.parametrize("seed", range(6))
def test_the_rate_is_concave_and_within_what_epsilon_implies(seed):
    rng = np.random.default_rng(seed)
    sigmas = 10 ** rng.uniform(-0.7, 2) * rng.uniform(1, 1.2, rng.integers(1, 60))
    certificate = certify(sigmas, POISSON, 10.0 ** -rng.integers(2, 40), bands=int(rng.integers(1, 11)))
    rates = np.linspace(0, 1, 101)
    found = certificate.attack_rate(rates)
    assert np.all(np.diff(found) >= 0)
    assert np.all(np.diff(found, 2) <= 1e-9)
    assert np.all((rates <= found) & (found <= replace(certificate).attack_rate(rates)))
    assert (found - rates).max() <= certificate.advantage + 1e-9 <= (found - rates).max() + 0.011


@pytest.mark.parametrize("rate", [-0.1, 5, math.nan, "0.1", None, True, [0.1, 2], [[0.1]], 1j, 10**400])
def test_a_bad_rate_is_refused(rate):
    with pytest.raises(NoiseplanError, match="false_positive_rate must be a number from 0 to 1"):
        certify([1], FULL).attack_rate(rate)
