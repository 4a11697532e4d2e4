import numpy as np
import pytest

from noiseplan.advice.rate_search import best_factor, best_power, next_power

LIMITS = 1 / 64, 64


@pytest.mark.parametrize("top", np.linspace(-2.4, 1.4, 9))
def test_five_trials_find_the_top_of_a_parabola(top):
    scores = {}
    for _ in range(5):
        power = next_power(scores, 0)
        assert power not in scores
        scores[power] = -((power - top) ** 2)
    assert best_power(scores, 0) == pytest.approx(top)


def test_the_choice_stays_among_the_tried_rates():
    assert best_power({}, 0) == 0
    assert best_power({0: 0.1, 1: 0.2, 2: 0.9}, 0) == 2


def test_scores_that_tie_send_the_search_both_ways_and_keep_the_start():
    scores = {}
    for trial in range(5):
        scores[next_power(scores, 0.01)] = 0.5 + 0.005 * trial
    assert sorted(scores) == [-2.5, -1, 0, 1.5, 3]
    assert best_power(scores, 0.01) == 0


@pytest.mark.parametrize("start", [0, 0.5, 6])
@pytest.mark.parametrize(("top", "found"), [(-9, -6), (-1.4, -1.5), (0, 0), (0.3, 0.5), (2.6, 2.5), (9, 6)])
def test_a_search_without_noise_walks_either_way_and_stops_at_its_limits(start, top, found):
    assert best_factor(lambda rates: (np.log2(rates) - top) ** 2, 2**start, LIMITS) == 2**found


@pytest.mark.parametrize(("edge", "found"), [(-2.3, -2.5), (-9, -6)])
def test_a_search_backs_away_from_runs_that_diverge(edge, found):
    assert best_factor(lambda rates: np.where(rates < 2**edge, -rates, np.inf), 1, LIMITS) == 2**found


def test_a_rate_that_changes_nothing_is_kept():
    assert best_factor(np.zeros_like, 4.2, LIMITS) == 4


def test_errors_that_are_relative_to_the_best_of_one_call_lead_to_the_same_rate():
    def relative(rates):
        errors = 1 + np.log2(rates / 4) ** 2
        return errors / errors.min()

    assert best_factor(relative, 1, LIMITS) == 4
