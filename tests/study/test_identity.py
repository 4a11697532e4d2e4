from dataclasses import replace

import pytest
import torch
from torch import nn

import noiseplan as npl
from noiseplan.study.measuring.identity import digest, identify

SETTINGS = {"scale": 1.0}
LIMIT = 1e9


def scaled(outputs, targets):
    return nn.functional.cross_entropy(outputs * SETTINGS["scale"], targets).clamp(max=LIMIT)


def capped(limit):
    return lambda outputs, targets: nn.functional.cross_entropy(outputs.clamp(max=limit), targets)


@pytest.fixture
def identity(simulate):
    def of(recipe):
        with simulate(recipe) as simulation:
            return identify(recipe, simulation)

    return of


def late(factor):
    return lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: factor if t > 10 else 1)


def test_the_smallest_change_gives_another_identity(make_recipe, identity):
    def nudged(pick):
        recipe = make_recipe()
        pick(recipe).data.view(-1)[0] += 1e-12
        return recipe

    def frozen(nudge):
        recipe = make_recipe()
        recipe.model[0].requires_grad_(False).weight.data[0, 0] += nudge
        return recipe

    def activated(layer):
        recipe = make_recipe()
        recipe.model.append(layer)
        return recipe

    recipes = [
        make_recipe(),
        nudged(lambda recipe: recipe.model[0].weight),
        nudged(lambda recipe: recipe.public_data.tensors[0]),
        frozen(0),
        frozen(1e-12),
        activated(nn.Hardtanh(-50, 50)),
        activated(nn.Hardtanh(-50, 51)),
        make_recipe(scheduler=late(0.5)),
        make_recipe(scheduler=late(0.6)),
        make_recipe(loss=nn.CrossEntropyLoss(label_smoothing=1e-12)),
        make_recipe(loss=capped(50)),
        make_recipe(loss=capped(51)),
        make_recipe(
            loss=lambda outputs, targets: nn.functional.cross_entropy(outputs.clamp(max=52), targets)
        ),
        make_recipe(
            loss=lambda outputs, targets: nn.functional.cross_entropy(outputs.clamp(max=53), targets)
        ),
        replace(make_recipe(), clip=0.7 + 1e-12),
    ]
    found = [identity(recipe) for recipe in recipes]
    assert len(set(found)) == len(found)
    assert (identity(make_recipe()), identity(make_recipe(loss=capped(50)))) == (found[0], found[10])


def test_globals_that_the_loss_reads_count(make_recipe, identity, monkeypatch):
    found = {identity(make_recipe(loss=scaled))}
    monkeypatch.setitem(SETTINGS, "scale", 2.0)
    found.add(identity(make_recipe(loss=scaled)))
    monkeypatch.setitem(globals(), "LIMIT", 1e8)
    assert len(found | {identity(make_recipe(loss=scaled))}) == 3


def test_measured_memory_does_not_count(make_recipe, simulate):
    with simulate(recipe := make_recipe()) as simulation:
        training = replace(simulation.training, piece_size=simulation.training.piece_size + 1)
        assert identify(recipe, replace(simulation, training=training)) == identify(recipe, simulation)


def test_linear_models():
    found = [identify(npl.Linear([0, factor]), None) for factor in (0.5, 0.5, 0.6)]
    assert found[0] == found[1] != found[2]


def test_budgets_differ_by_their_earlier_runs_even_if_those_state_the_same_numbers():
    def budget(sigma):
        earlier = npl.certify([sigma], npl.Poisson(batch_size=1, records=10), delta=0.01)
        return npl.Budget(epsilon=1, delta=1e-5, spent=[earlier])

    assert budget(20).spent[0].epsilon == budget(50).spent[0].epsilon == 0
    assert digest(budget(20)) == digest(budget(20)) != digest(budget(50))
