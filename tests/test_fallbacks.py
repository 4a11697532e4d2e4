"""An optimizer that noiseplan does not know, or a model too large to simulate, still gets a plan."""

from dataclasses import replace

import pytest
import torch
from torch import nn, optim

import noiseplan as npl
from noiseplan.integrations.opacus import make_private
from noiseplan.simulate.adjoint import Run
from noiseplan.study.comparison import examine

BUDGET = npl.Budget(rho=1)
pytestmark = pytest.mark.filterwarnings("ignore:The noise is so large", "ignore:The recipe's learning rate")


def summed(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets, reduction="sum")


class Signed(optim.Optimizer):
    """It has no learning rate at all."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= parameter.grad.sign()


@pytest.mark.parametrize("kind", [optim.Adagrad, Signed])
def test_any_optimizer_gets_the_uniform_noise_of_sgd(make_recipe, kind):
    recipe = make_recipe(optimizer=lambda model: kind(model.parameters()), loss=summed, steps=2)
    plan, plain = npl.design(recipe, BUDGET), npl.design(make_recipe(loss=summed, steps=2), BUDGET, "uniform")
    assert (plan.fingerprint, plan.lr_scale, plan.notes.requested) == (plain.fingerprint, 1, "auto")
    assert f"and not {kind.__name__}" in plan.notes.verdict
    model, optimizer, loader = make_private(plan, recipe.model, recipe.optimizer, recipe.public_data)
    with pytest.raises(npl.NoiseplanError, match="before make_private wraps it"):
        replace(recipe, optimizer=optimizer)
    for inputs, targets in loader:
        summed(model(inputs), targets).backward()
        optimizer.step()
    assert optimizer.steps_taken == 2


def test_nothing_is_fitted_to_an_unknown_optimizer(make_recipe):
    recipe = make_recipe(optimizer=lambda model: optim.NAdam(model.parameters()), public_data=None)
    for attempt in (lambda: npl.design(recipe, BUDGET, "decay"), lambda: npl.compare(recipe, BUDGET)):
        with pytest.raises(npl.NoiseplanError, match="not NAdam"):
            attempt()
    plan = npl.design([make_recipe(public_data=None), recipe], BUDGET)
    assert plan.notes.method == "uniform"
    assert "with this optimizer" in examine(recipe, plan, 1.0, None, npl.Options(), False).verdict


@pytest.fixture
def default_memory(monkeypatch):
    """Makes a small limit the default, so that a small model is too large for it."""

    def options(memory):
        monkeypatch.setattr(npl.Options, "memory", memory)
        return npl.Options(memory=memory, paths=2, geometry=False)

    return options


@pytest.mark.parametrize("loss", [summed, nn.functional.cross_entropy])
def test_a_model_too_large_to_run_gets_the_closed_form(make_recipe, default_memory, loss):
    recipe, options = make_recipe(loss=loss), default_memory(2_000)
    with pytest.warns(UserWarning, match="Nothing was simulated"):
        plan = npl.design(recipe, BUDGET, "linearized", options=options)
    blind = npl.design(replace(recipe, public_data=None), BUDGET, "linearized")
    assert plan.noise_multipliers.tolist() == blind.noise_multipliers.tolist()
    assert (plan.notes.evidence, plan.loss_reduction) == (
        "optimizer-only",
        "sum" if loss is summed else "mean",
    )
    assert "Raise Options(memory=)" in plan.notes.verdict
    assert "within the memory limit" in examine(recipe, plan, 1.0, None, options, False).verdict


def test_a_model_too_large_to_differentiate_is_still_run(make_recipe, default_memory, monkeypatch):
    torch.manual_seed(0)
    recipe = make_recipe(nn.Linear(5, 3).double(), steps=4)
    monkeypatch.setattr("noiseplan.simulate.resources.Resources._checkpoint_bytes", 10**7)
    monkeypatch.delattr(Run, "pull_back")
    plan = npl.design(recipe, BUDGET, options=default_memory(10**7))
    assert plan.notes.evidence == "public-data"
    assert "derivative does not fit" in plan.notes.verdict
    with pytest.raises(npl.NoiseplanError, match="derivative of a simulated path"):
        npl.design(recipe, BUDGET, options=npl.Options(memory=10**7 + 1))
