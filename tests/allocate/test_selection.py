from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from noiseplan.allocate.response import Candidate, Noise, Paths
from noiseplan.allocate.selection.advice import Advice
from noiseplan.allocate.selection.comparison import Comparison
from noiseplan.allocate.selection.verdicts import decided_gain, is_clear, paired_gain
from noiseplan.privacy.strategy import Strategy

UNIFORM = Noise(np.ones(4))
TIMED = Candidate(Noise(np.arange(1.0, 5)), "linearized", 0.9)
CORRELATED = Candidate(Noise(np.ones(4), Strategy.toeplitz([1, 0.5], 4)), "correlated", 0.04)


class Scripted:
    measure = "loss"

    def __init__(self, error):
        self.error = error

    def errors(self, candidates, paths, selecting=False):
        scatter = np.random.default_rng(paths.seed).normal(
            0, 1e-3, (len(candidates), paths.draws, paths.count, 10)
        )
        return (
            np.reshape(
                [self.error(each.noise, each.settings.lr_scale, selecting) for each in candidates],
                (-1, 1, 1, 1),
            )
            + scatter
        )


def choose(error, candidates, may_decline=True, slowdown=1, blind=None):
    def advise(noise):
        return Advice(slowdown, slowdown) if noise.bands > 1 else Advice()

    paths = Paths(0, 2), Paths(1, 2, 4)
    return Comparison(Scripted(error), UNIFORM, *paths, may_decline, advise).choose(candidates, blind)


def gain_of(*errors):
    scorer = SimpleNamespace(measure="loss", errors=lambda *_, selecting: errors)
    return paired_gain(scorer, Candidate(UNIFORM), TIMED, Paths(0, 2))


def test_with_one_fold_the_interval_is_students_on_paired_draws():
    baseline, candidate = np.random.default_rng(0).uniform(1, 2, (2, 5, 3, 1))
    gain = gain_of(baseline, candidate)
    expected = stats.ttest_rel(baseline.mean((1, 2)), candidate.mean((1, 2))).confidence_interval()
    assert (gain.low, gain.high) == pytest.approx(np.array(expected) / baseline.mean())


def test_the_interval_covers_the_truth_when_runs_and_records_both_vary():
    rng, covered, claimed = np.random.default_rng(0), 0, 0
    for _ in range(400):
        change = rng.normal(size=(4, 1, 1)) + 2 * rng.normal(size=10) + rng.normal(size=(4, 2, 10))
        gain = gain_of(np.ones((4, 2, 10)), 1 + change / 50)
        covered, claimed = covered + (gain.low < 0 < gain.high), claimed + is_clear(gain)
    assert 0.93 <= covered / 400 <= 0.995
    assert claimed / 400 < 0.04


def test_a_gain_seen_only_in_screening_is_not_believed():
    def error(noise, rate, selecting):
        return 0.5 if noise.multipliers is TIMED.noise.multipliers and not selecting else 1

    assert choose(error, [TIMED]).noise is UNIFORM
    forced = choose(error, [TIMED], may_decline=False)
    assert forced.noise.multipliers is TIMED.noise.multipliers
    assert forced.verdict.startswith("No clear gain")


def test_a_gain_that_the_records_disagree_on_is_called_unclear_not_absent():
    class Divided(Scripted):
        def errors(self, candidates, paths, selecting=False):
            errors = super().errors(candidates, paths)
            errors[-1, ..., 0] -= 0.9
            return errors

    model, paths = Divided(lambda noise, rate, selecting: 1), (Paths(0, 2), Paths(1, 2, 4))
    choice = Comparison(model, UNIFORM, *paths, may_decline=True).choose([TIMED])
    assert choice.noise is UNIFORM
    assert choice.verdict.startswith("Uniform is kept, as no gain is clear")


@pytest.mark.parametrize(("tested", "method"), [(0.9, "correlated"), (0.8, "linearized")])
def test_the_plan_that_no_data_would_give_is_left_only_for_one_that_beats_it_in_the_test(tested, method):
    def error(noise, rate, selecting):
        if noise is TIMED.noise:
            return tested if selecting else 0.5
        return 0.9 if noise.bands > 1 else 1

    choice = choose(error, [TIMED, CORRELATED], blind=CORRELATED)
    assert (choice.method, choice.gain.estimate) == (method, pytest.approx(1 - tested, abs=0.01))


def test_a_diverging_candidate_loses():
    assert (
        choose(lambda noise, rate, selecting: np.inf if noise.bands > 1 else 1, [CORRELATED]).method
        == "uniform"
    )


def test_the_best_rate_is_found():
    def error(noise, rate, selecting):
        return 0.5 + np.log(rate / 2.8) ** 2 if noise.bands > 1 else rate

    choice = choose(error, [TIMED, CORRELATED])
    assert (choice.method, choice.settings.lr_scale) == ("correlated", 2.8)
    assert choice.gain.low < 0.5 < choice.gain.high


def test_a_gain_that_a_higher_rate_gives_uniform_noise_too_is_not_the_plans():
    assert choose(lambda noise, rate, selecting: 1 + np.log(rate / 3) ** 2, [CORRELATED]).method == "uniform"


@pytest.mark.parametrize(("slowdown", "best"), [(6, 24), (6, 6), (16, 2.8)])
def test_the_search_starts_at_uniform_noises_speed_and_can_go_lower(slowdown, best):
    def error(noise, rate, selecting):
        return 0.5 + np.log(rate / best) ** 2 if noise.bands > 1 else 1

    choice = choose(error, [CORRELATED], slowdown=slowdown)
    assert (choice.method, choice.settings.lr_scale) == ("correlated", best)


def test_a_plan_does_not_win_by_slowing_a_rate_that_was_too_high():
    def error(noise, rate, selecting):
        speed = rate / (8 if noise.bands > 1 else 1)
        return 1 + np.log(4 * speed) ** 2

    assert choose(error, [CORRELATED], slowdown=8).method == "uniform"


@pytest.mark.parametrize(("saving", "least", "most"), [(0.05, 0.9, 1), (0, 0, 0.05)])
def test_a_promising_gain_in_scattered_runs_is_retested_on_other_draws(saving, least, most):
    class Scattered(Scripted):
        def errors(self, noises, paths, selecting=False):
            draws = [np.random.default_rng(paths.seed + draw).normal(0, 0.04) for draw in range(paths.draws)]
            return np.reshape([np.ones(paths.draws), 1 - saving + np.array(draws)], (2, -1, 1, 1))

    choices = [
        Comparison(Scattered(None), UNIFORM, Paths(0, 1), Paths(seed, 1, 4), True).choose([TIMED])
        for seed in range(0, 30_000, 100)
    ]
    assert least <= np.mean([choice.method != "uniform" for choice in choices]) <= most


@pytest.mark.parametrize(("gain", "scatter", "draws"), [(0.2, 1, [2]), (-0.2, 1, [2]), (0.01, 300, [2, 4])])
def test_a_comparison_stops_once_it_is_decided(gain, scatter, draws):
    asked = []

    def errors(candidates, paths, selecting):
        asked.append(paths.draws)
        theirs = np.ones((paths.draws, 2, 10))
        return theirs, theirs - gain + scatter * 1e-3 * np.linspace(-1, 1, 10)

    scorer = SimpleNamespace(measure="loss", errors=errors)
    found = decided_gain(scorer, Candidate(UNIFORM), TIMED, Paths(0, 2, 4))
    assert (asked, found.estimate) == (draws, pytest.approx(gain))


def test_stopping_early_claims_few_false_gains():
    rng, claimed = np.random.default_rng(0), 0
    for _ in range(300):
        change = (rng.normal(size=(4, 1, 1)) + 2 * rng.normal(size=10) + rng.normal(size=(4, 2, 10))) / 50

        def errors(candidates, paths, selecting, change=change):
            return np.ones((paths.draws, 2, 10)), 1 + change[: paths.draws]

        scorer = SimpleNamespace(measure="loss", errors=errors)
        claimed += is_clear(decided_gain(scorer, Candidate(UNIFORM), TIMED, Paths(0, 2, 4)))
    assert claimed / 300 < 0.04
