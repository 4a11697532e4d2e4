"""The iterative methods on a model whose true gains the linearization gets wrong."""

import numpy as np
import pytest

import noiseplan as npl
from noiseplan.allocate.response import Paths
from noiseplan.allocate.schedules.mirror_descent import mirror_descent
from noiseplan.allocate.schedules.nonlinear import MAX_SWEEPS, nonlinear
from noiseplan.allocate.spending import Spending

STEPS = 60
LINEARIZED = np.where(np.arange(STEPS) < 25, 1.0, 9.0)
TRUE = LINEARIZED * np.linspace(0.2, 2, STEPS)


class Sampled:
    """The squared norm of sum_t sqrt(gain_t) multiplier_t z_t."""

    evidence, steps = "public-data", STEPS

    def __init__(self, gains, width):
        self.gains, self.width, self.seeds = gains, width, []

    def slopes(self, noise, paths):
        self.seeds.append(paths.seed)
        draws = np.random.default_rng(paths.seed).normal(size=(paths.count, STEPS, self.width))
        kicks = draws * (np.sqrt(self.gains / self.width) * noise.multipliers)[:, None]
        return (kicks.sum(1) ** 2).sum(1), 2 * np.einsum("ptw,pw->pt", kicks, kicks.sum(1))

    def errors(self, candidates, paths, selecting=False):
        return np.reshape([self.gains @ each.noise.multipliers**2 for each in candidates], (-1, 1, 1, 1))


@pytest.fixture
def spending():
    return Spending(npl.AnyBatches(batch_size=1), npl.Budget(rho=2), STEPS, 1e-6)


def excess(gains, noise):
    return gains @ noise.multipliers**2 / np.sqrt(gains).sum() ** 2 - 1


def test_a_smooth_mistake_is_corrected_on_fresh_paths(spending):
    model = Sampled(TRUE, 40)
    assert excess(TRUE, spending.noise(np.sqrt(LINEARIZED))) > 0.04
    assert excess(TRUE, nonlinear(model, spending, LINEARIZED, Paths(0, 32))) < 0.004
    assert 1 < len(set(model.seeds)) == len(model.seeds) < MAX_SWEEPS


def test_right_gains_are_left_alone_after_one_sweep(spending):
    model = Sampled(LINEARIZED, 3000)
    assert excess(LINEARIZED, nonlinear(model, spending, LINEARIZED, Paths(0, 4))) < 2e-4
    assert len(model.seeds) == 1


@pytest.mark.parametrize("fresh", [False, True])
def test_mirror_descent_on_fixed_or_fresh_paths(fresh, spending):
    model = Sampled(TRUE, 200)
    assert excess(TRUE, spending.uniform) > 0.3
    assert excess(TRUE, mirror_descent(model, spending, Paths(0, 32), fresh, Paths(999, 1))) < 0.03
    assert (len(set(model.seeds)) > 1) == fresh
