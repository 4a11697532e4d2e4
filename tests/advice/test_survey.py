from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import noiseplan as npl
from noiseplan.advice.survey import COARSENESS
from noiseplan.allocate.response import Noise

BUDGET = npl.Budget(rho=0.5)
pytestmark = pytest.mark.filterwarnings("ignore:The recipe's learning rate")


def recipe(sampling=None, loss=None, **settings):
    model, sampling = nn.Linear(5, 2), sampling or npl.FixedOrder(batch_size=8, records=256)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, **settings)
    return npl.Recipe(model, loss or nn.CrossEntropyLoss(), optimizer, steps=7, clip=1, sampling=sampling)


def test_rows_against_the_closed_form_of_uniform_noise():
    found = npl.survey(recipe(), BUDGET, max_epochs=8)
    for row in found.rows:
        assert row.steps == row.epochs * 256 // row.batch_size
        drift = (row.epochs / (2 * 0.5)) ** 0.5 * row.steps**0.5 / row.batch_size
        uniform = np.hypot(drift, COARSENESS) / row.steps
        assert uniform / row.bands**0.5 < row.noise < uniform  # b bands save less than a factor b in variance
    near = [row for row in found.rows if row.noise <= 1.05 * min(row.noise for row in found.rows)]
    assert found.recommended in near
    assert found.recommended.epochs == min(row.epochs for row in near)


@pytest.mark.parametrize("loss", [None, nn.MSELoss()])
def test_the_estimates_are_near_the_real_design_s(loss):
    described = recipe(npl.Poisson(batch_size=8, records=2_100), loss=loss, momentum=0.9)
    budget = npl.Budget(epsilon=4, delta=1e-5)
    row = npl.survey(described, budget, max_epochs=1).recommended
    sampling = replace(described.sampling, batch_size=row.batch_size)
    plan = npl.design(replace(described, steps=row.steps, sampling=sampling), budget)
    assert plan.bands == row.bands > 1
    assert plan.learning_rate == pytest.approx(row.learning_rate, rel=0.4)


def test_momentum_gets_no_credit_for_what_it_has_not_delivered():
    """A gradient that is k steps old has had 1 - 0.9**k of its effect, and so has its noise."""
    described = replace(recipe(momentum=0.9), steps=12)
    effects, noise = 1 - 0.9 ** np.arange(1, 13), Noise(np.full(12, 3.0))
    expected = 3 / 8 * np.linalg.norm(effects) / effects.sum()
    assert described._problem().drift.surviving_noise(noise) == pytest.approx(expected)


def test_no_rate_without_evidence():
    found = npl.survey(recipe(loss=nn.PoissonNLLLoss()), BUDGET, max_epochs=1)
    assert {row.learning_rate for row in found.rows} == {None}
    assert "log link" in found.verdict


@pytest.mark.parametrize(
    ("model", "epochs", "words"),
    [
        (1_000, 5, "rho budget"),
        ("1000", 5, "number of records"),
        (0, 5, "records"),
        (recipe(), 0, "max_epochs"),
        (recipe(npl.AnyBatches(batch_size=4)), 5, "no count of records"),
        (recipe(npl.FixedOrder(batch_size=1, records=4)), 1, "no run of 10"),
    ],
)
def test_bad_input(model, epochs, words):
    with pytest.raises(npl.NoiseplanError, match=words):
        npl.survey(model, BUDGET, max_epochs=epochs)
