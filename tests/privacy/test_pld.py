"""Each rounding inside the accountant, against the exact curve that it must dominate."""

import math

import numpy as np
import pytest
from dp_accounting import get_epsilon_gaussian
from dp_accounting.pld.privacy_loss_mechanism import AdjacencyType, GaussianPrivacyLoss
from dp_accounting.rdp.rdp_privacy_accountant import compute_delta
from scipy import special

from noiseplan.privacy.accounting.levels import make_levels
from noiseplan.privacy.accounting.losses import gaussian_losses, zcdp_losses
from noiseplan.privacy.accounting.pld import pld_epsilons


def curve(losses, width, epsilons):
    grid = (losses.first + np.arange(len(losses.masses))) * width
    return np.maximum(-np.expm1(np.minimum(epsilons[:, None] - grid, 0)), 0) @ losses.masses + losses.infinite


def gaussian_curve(mu, epsilon):
    return special.ndtr(mu / 2 - epsilon / mu) - np.exp(epsilon + special.log_ndtr(-mu / 2 - epsilon / mu))


@pytest.mark.parametrize("scale", [1e-4, 0.3, 2, 20])
@pytest.mark.parametrize("spacing", [0.015, 0.5])
def test_a_level_dominates_the_step_it_replaces(scale, spacing):
    mus = scale * np.sort(np.random.default_rng(0).uniform(1, 2, 300))[:, None]
    levels = make_levels(mus, spacing)  # a group for each step
    epsilons = scale * (np.linspace(0, 7, 50) + scale * np.linspace(0, 2, 50))
    at_knots = gaussian_curve(levels.knots[:, None], epsilons)
    weight = levels.weight[:, None]
    mixed = weight * at_knots[levels.upper] + (1 - weight) * at_knots[np.maximum(levels.upper - 1, 0)]
    assert len(levels.knots) < 250
    assert np.all(levels.counts @ mixed >= gaussian_curve(mus, epsilons) * (1 - 1e-9))


@pytest.mark.parametrize(
    ("mu", "rate", "width"), [(1, 0.01, 0.003), (0.05, 0.5, 0.01), (6, 0.2, 0.5), (2, 1, 0.1)]
)
def test_rounded_losses_meet_the_curve_on_the_grid_and_exceed_it_between(mu, rate, width):
    epsilons = np.arange(-40, 41) * width / 2
    directions = (AdjacencyType.REMOVE, AdjacencyType.ADD)
    for losses, direction in zip(gaussian_losses(mu, rate, width, 1e-14), directions, strict=True):
        exact = GaussianPrivacyLoss(1 / mu, sampling_prob=rate, adjacency_type=direction)
        truth, ours = exact.get_delta_for_epsilon(epsilons), curve(losses, width, epsilons)
        assert np.all(ours >= truth - 1e-15)
        np.testing.assert_allclose(ours[::2], truth[::2], atol=1e-11)


@pytest.mark.parametrize("rho", [1e-8, 0.02, 1, 200])
def test_the_zcdp_pair_follows_the_renyi_conversion(rho):
    width = math.sqrt(rho) / 20
    losses = zcdp_losses(rho, width, 1e-15)
    epsilons = (round(rho / width) + np.array([40, 80, 140])) * width
    orders = 1 + np.geomspace(0.011, 1e6, 5000)
    peer = [compute_delta(orders, rho * orders, epsilon)[0] for epsilon in epsilons]
    np.testing.assert_allclose(curve(losses, width, epsilons), peer, rtol=1e-3)
    assert losses.masses.sum() + losses.infinite == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize("rho", [0.001, 0.1, 2])
def test_the_zcdp_pair_dominates_two_point_mechanisms(rho):
    rng = np.random.default_rng(0)
    p = special.expit(rng.uniform(-8, 8, 20_000))
    q = special.expit(special.logit(p) + rng.normal(0, 2 * math.sqrt(rho), len(p)))
    orders = 1 + np.geomspace(1e-3, 1e4, 60)[:, None]

    def charge(a, b):
        terms = [orders * np.log(x) + (1 - orders) * np.log(y) for x, y in ((a, b), (1 - a, 1 - b))]
        return (np.logaddexp(*terms) / (orders * (orders - 1))).max(axis=0)

    private = np.maximum(charge(p, q), charge(q, p)) < 0.98 * rho
    width = math.sqrt(rho) / 20
    epsilons = np.arange(-100, 100, 3) * width
    p, q, factor = p[private, None], q[private, None], np.exp(epsilons)
    worst = (np.maximum(p - factor * q, 0) + np.maximum(1 - p - factor * (1 - q), 0)).max(axis=0)
    assert private.sum() > 1000
    assert np.all(worst <= curve(zcdp_losses(rho, width, 1e-15), width, epsilons) + 1e-12)


@pytest.mark.parametrize("seed", range(12))
def test_composed_gaussians_against_their_closed_form(seed):
    """At rate 1 the truth is known for any schedule and delta, however far below round-off."""
    rng = np.random.default_rng(seed)
    mus = np.exp(rng.uniform(0, rng.choice([0.2, 1.5]), int(10 ** rng.uniform(0, 4))))
    total, delta = 10 ** rng.uniform(-2.5, 1.6), 10.0 ** -rng.integers(3, 30)
    levels = make_levels(mus[None] * total / np.linalg.norm(mus), 0.015)
    truth = get_epsilon_gaussian(1 / total, delta)
    assert truth <= max(pld_epsilons([(levels, 1.0)], delta, 0.0, truth, 1e-3, math.inf)) <= 1.006 * truth
    for poor_guess in (truth / 30, truth * 30):
        assert truth <= max(pld_epsilons([(levels, 1.0)], delta, 0.0, poor_guess, 0.1, math.inf))
