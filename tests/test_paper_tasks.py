"""The paper's tasks are as it states them, and their scorer trains as the recipe says."""

import itertools
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

sys.path.insert(0, str(Path(__file__).parents[1]))  # The benchmarks are not installed.

from benchmarks.common.recipes import FASHION
from benchmarks.paper import baselines, tasks
from benchmarks.paper.paired import signed_rank
from benchmarks.paper.training import FLOOR

STATED = {  # parameters, steps, batch, clip, sum of the rates, private and test records
    tasks.TABULAR: (64, 60, 256, 4, 10.8, 4_500, 1_500),
    tasks.CONSTANT: (6_634, 45, 192, 1.75, 6.75, 8_000, 3_000),
    tasks.RESTART: (6_634, 45, 192, 1.75, 2.0, 8_000, 3_000),
    tasks.HEAD: (86, 120, 384, 1, 120, 8_000, 3_000),
}


@pytest.fixture(scope="module", params=STATED)
def named(request):
    if request.param != tasks.TABULAR and not FASHION.is_dir():
        pytest.skip("Fashion-MNIST is not installed")
    return request.param, tasks.make(request.param, 0)


def test_the_recipe_has_the_stated_sizes(named):
    name, task = named
    recipe = task.recipe()
    size = sum(parameter.numel() for parameter in recipe.model.parameters())
    found = size, recipe.steps, recipe.sampling.batch_size, recipe.clip, sum(task.rates)
    assert (*found, len(task.private.labels), len(task.test.labels)) == pytest.approx(STATED[name])


def test_no_private_record_is_public(named):
    public, private = (
        {row.tobytes() for row in part.features.numpy()} for part in (named[1].public, named[1].private)
    )
    assert len(private) > 4_000
    assert not public & private


def test_training_without_noise_learns(named):
    name, task = named
    assert task.accuracy(task.noiseless(task.private)) > (60 if name == tasks.TABULAR else 50)


def test_the_scorer_steps_as_torch_does_on_the_recipe(named):
    task = replace(named[1], rates=named[1].rates[24:27], batches=named[1].batches[:3, :5])
    recipe, white, charges = task.recipe(), task.white_noise(2, 0), torch.tensor([50.0, 20.0, 80.0])
    parameters = list(recipe.model.parameters())
    for step, rows in enumerate(task.batches):
        if step:
            recipe.scheduler.step()
        total = task.clip * (2 / charges[step]).sqrt() * white[step, 1]  # A charge is 2 / multiplier**2.
        for inputs, target in (recipe.public_data[row[None]] for row in rows):
            parts = torch.autograd.grad(recipe.loss(recipe.model(inputs), target), parameters)
            gradient = torch.nn.utils.parameters_to_vector(parts)
            total += gradient / (1 + (gradient.norm() / task.clip) ** 2).sqrt()
        for parameter, part in zip(parameters, total.split([p.numel() for p in parameters]), strict=True):
            parameter.grad = part.view_as(parameter) / len(rows)
        recipe.optimizer.step()
    expected = torch.nn.utils.parameters_to_vector(parameters)
    torch.testing.assert_close(task.trained(task.public, charges, white)[1], expected)


def test_tabular_columns_are_correlated_as_stated():
    lags = np.abs(np.subtract.outer(range(64), range(64)))
    assert tasks.make(tasks.TABULAR, 1).private.features.T.cov().numpy() == pytest.approx(
        0.65**lags, abs=0.08
    )


def test_noiseless_coefficients_predict_the_error_of_small_noise():
    task = tasks.make(tasks.TABULAR, 0).double()
    charges = np.geomspace(1e3, 1e2, 60)
    ends = task.trained(task.public, torch.tensor(charges), task.white_noise(200, 0))
    error = (ends - task.noiseless(task.public)).square().sum(1).mean().item()
    assert error == pytest.approx((task.noiseless_coefficients() / charges).sum(), rel=0.05)


def test_the_baselines_spend_the_budget_above_the_floor():
    rest = baselines.RHO - FLOOR
    assert baselines.scaled_to_budget(np.array([1, 1e-9, 3])) == pytest.approx(
        [rest / 4, FLOOR, 3 * rest / 4]
    )


def test_one_wild_seed_does_not_swamp_the_paired_test():
    errors, baseline = np.ones(10), np.append(np.linspace(1.005, 1.02, 9), 1.4)
    assert stats.ttest_rel(errors, baseline).pvalue > 0.2
    found = signed_rank(errors, baseline)
    assert found.p_value == pytest.approx(2 / 2**10)
    assert 1 < found.estimate < 1.5


def test_the_paired_interval_leaves_out_eight_midpoints_at_each_end():
    """As the signed-rank tables say for ten pairs at 5%."""
    logs = np.random.default_rng(0).normal(size=10)
    midpoints = sorted(np.mean(pair) for pair in itertools.combinations_with_replacement(logs, 2))
    found = signed_rank(np.exp(-logs), np.ones(10))
    assert [found.low, found.high] == pytest.approx(100 * (1 - np.exp([-midpoints[8], -midpoints[-9]])))
