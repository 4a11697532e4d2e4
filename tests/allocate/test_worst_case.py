from types import SimpleNamespace

import numpy as np
import pytest

from noiseplan.allocate.response import Candidate, Noise, Paths
from noiseplan.allocate.robust.worst_case import WorstCase


def model(error, folds=2):
    """Some folds are harder than others, by the same amount for every noise."""

    def errors(candidates, paths, selecting):
        values = [error(each.noise.multipliers[0], each.settings.lr_scale) for each in candidates]
        return np.reshape(values, (-1, 1, 1, 1)) + np.linspace(-0.5, 0.5, folds)

    return SimpleNamespace(errors=errors, measure="loss")


def noises(*multipliers):
    return [Noise(np.array([value])) for value in multipliers]


def candidates(*multipliers, lr_scale=1.0):
    return [Candidate(noise).at_rate(lr_scale) for noise in noises(*multipliers)]


def test_each_noise_is_scored_by_its_worst_model_whatever_their_scales_and_folds():
    models = [model(lambda x, _: 1 + (x - 1) ** 2), model(lambda x, _: 50 + 25 * (x - 4) ** 2, folds=5)]
    worst = WorstCase(models, noises(1, 4))
    errors = worst.errors(candidates(1, 2, 4), Paths(0, 1), selecting=True)
    assert errors[:, 0, 0] == pytest.approx(np.array([[5.5, 5.5], [3, 3], [10, 10]]))
    assert worst.confirmed == pytest.approx(np.array([[1, 5.5], [2, 3], [10, 1]]))


def test_a_models_own_plan_gets_the_same_learning_rates():
    worst = WorstCase([model(lambda x, rate: x / rate)], noises(1))
    errors = worst.errors(candidates(3) + candidates(3, lr_scale=2), Paths(0, 1))
    assert errors.mean((1, 2, 3)) == pytest.approx([6, 3])


def test_a_run_that_diverges_on_one_model_is_never_best():
    models = [model(lambda x, _: x), model(lambda x, rate: np.inf if rate > 1 else x)]
    worst = WorstCase(models, noises(1, 1))
    errors = worst.errors(candidates(2) + candidates(1, lr_scale=2), Paths(0, 1))
    assert errors.mean((1, 2, 3)).tolist() == [2, np.inf]
    assert np.isinf(worst.errors(candidates(1, lr_scale=2), Paths(0, 1))).all()
