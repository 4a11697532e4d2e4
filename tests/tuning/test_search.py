import numpy as np
import pytest

from noiseplan.advice.tuning.search import best_power, next_power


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
