"""The sums that standardising releases: what one record can add, their noise, and their price."""

import math

import numpy as np
import pytest
import torch
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant

import noiseplan as npl
from noiseplan.privacy.certificate import certify_runs
from noiseplan.tables.measuring import _Column, measured
from noiseplan.tables.releases import BINS, HISTOGRAMS, Releases, priced
from noiseplan.training.noise.randomness import Randomness

EVERYONE = npl.Poisson(batch_size=1000, records=1000)
ODD = [0, 1, -1, 3, 5e-324, 1e-300, -1e30, 1e200, 1.7e308, -1.7e308, math.inf, -math.inf, math.nan]


class Spied(Releases):
    """Keeps each noisy sum as it was released."""

    def __init__(self, rows, multiplier=2.0, seed=0):
        randomness = Randomness.create(secure=False, insecure_seed=seed)
        super().__init__(lambda: iter(rows.split(7)), priced(multiplier, EVERYONE, "record"), randomness)
        self.released = []

    def _noisy_sum(self, summed):
        self.released.append((found := super()._noisy_sum(summed))[0].ravel())
        return found


def all_releases(rows, random, **options):
    width, spied = rows.shape[1], Spied(rows, **options)
    for _ in range(HISTOGRAMS):
        spied.histograms(random.choice([0, 1, -3e9], width), random.choice([0, 0, 2.0], width))
    spied.moments(random.normal(size=width), 10.0 ** random.integers(-9, 9, width), random.uniform(0.1, 9, 2))
    return spied.released


def test_one_more_record_moves_each_release_by_at_most_one_and_can_use_all_of_that():
    random, moves = np.random.default_rng(0), []
    for case in range(60):
        width = int(random.integers(1, 9))
        rows = torch.tensor(random.choice([*ODD, *random.normal(size=9)], (20, width)))
        both = [all_releases(part, np.random.default_rng(case)) for part in (rows, rows[1:])]
        moves.append([np.linalg.norm(a - b) for a, b in zip(*both, strict=True)])
    assert np.max(moves, 0) == pytest.approx([1] * 5, abs=1e-9)


def test_the_noise_is_the_priced_one_and_differs_between_releases():
    rows, sigmas = torch.zeros(1, 3000, dtype=torch.float64), priced(50.0, EVERYONE, "record").sigmas
    released = all_releases(rows, np.random.default_rng(0), multiplier=50.0)
    assert [each.std() for each in released] == pytest.approx(sigmas, rel=0.03)
    assert abs(np.corrcoef([each[:6000] for each in released]) - np.eye(5)).max() < 0.05


def test_the_price_is_that_of_a_second_accountant():
    accountant = PLDAccountant()
    for multiplier in [9.0] * 4 + [9.0 / math.sqrt(2)]:
        accountant.compose(GaussianDpEvent(multiplier))
    found = certify_runs([priced(9.0, EVERYONE, "record")], 1e-5).epsilon
    assert found == pytest.approx(accountant.get_epsilon(1e-5), rel=1e-3)


def test_a_release_that_was_not_paid_for_cannot_be_made():
    spied = Spied(torch.ones(50, 2, dtype=torch.float64))
    measured(spied, 2, 0, 50)
    with pytest.raises(StopIteration):
        spied.histograms(np.zeros(2), np.zeros(2))


def test_a_histogram_keeps_the_count_and_the_mean():
    rows = 300 * torch.randn(500, 1, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 70
    [votes], _ = Spied(rows, 2e-4).histograms(np.array([20.0]), np.zeros(1))
    votes[abs(BINS) > 4096] = 0  # Noise alone.
    assert (votes.sum(), votes @ BINS / 500) == pytest.approx((500, rows.mean().item() - 20), abs=0.01)


KINDS = {
    "normal": lambda z, u: z,
    "millions": lambda z, u: 1e6 * z,
    "millionths": lambda z, u: 1e-6 * z,
    "year": lambda z, u: 2000 + (3 * z).round(),
    "two years": lambda z, u: 2019 + (u < 0.5),
    "timestamp": lambda z, u: 1.7e9 + 1e6 * z,
    "one-hot": lambda z, u: u < 0.3,
    "coded": lambda z, u: 1 + (u < 0.3),
    "income": lambda z, u: 3e4 * z.exp(),
    "mostly zero": lambda z, u: (u < 0.2) * 1e4 * (1 + u),
    "gaps": lambda z, u: (50 + 15 * z).masked_fill(u < 0.2, math.nan),
}


@pytest.mark.parametrize("seed", range(3))
def test_columns_of_every_kind_come_out_near_mean_0_and_spread_1(seed):
    """At the noise that 5,000 records get at epsilon 1. Constant columns must merely stay small."""
    torch.manual_seed(seed)
    columns = [kind(torch.randn(5000).double(), torch.rand(5000)).double() for kind in KINDS.values()]
    rows = torch.stack([*columns, torch.full((5000,), 7e5).double(), torch.zeros(5000).double()], 1)
    spied = Spied(rows, 33.0, seed)
    spied._read = lambda: iter([rows])
    means, spreads = measured(spied, rows.shape[1], 0, 5000)
    scaled = (rows.numpy() - means) / spreads
    found = dict(zip(KINDS, np.nanstd(scaled, 0), strict=False))
    assert {name: spread for name, spread in found.items() if not 0.5 < spread < 2} == {}
    assert abs(np.nanmean(scaled, 0)).max() < 0.6


@pytest.mark.parametrize("is_settled", [False, True])
def test_a_fluke_far_out_does_not_resize_a_column_and_a_real_cluster_does(is_settled):
    """A target that is taken for a million times its size gives wild predictions."""
    for evidence, is_resized in ((6.5, False), (12, True)):
        column = _Column(spread=1.0, is_settled=is_settled)
        histogram = 20.0 * np.isin(abs(BINS), [0.5, 1]) * (not is_settled) + evidence * (BINS == 2**24)
        column.learn(histogram, 5.0)
        assert (column.spread > 2) == is_resized
