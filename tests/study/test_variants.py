import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import noiseplan as npl
from noiseplan.allocate.response import Candidate, Noise, Paths
from noiseplan.study.measuring.variants import Variant, for_evaluation, perturbations


def rows(records):
    return {tuple(row) for row in records[0].tolist()}


def federated(recipe, clients):
    return npl.Federated(
        recipe.model,
        recipe.loss,
        recipe.optimizer,
        public_clients=npl.split_by_label(recipe.public_data, clients),
        rounds=4,
        clip=0.5,
        sampling=npl.FixedOrder(batch_size=12, records=24),
        local_optimizer=torch.optim.SGD(recipe.model.parameters(), 0.3),
    )


@pytest.mark.parametrize("clients", [None, 2, 20])
def test_evaluation_records_are_neither_fitted_to_selected_on_nor_trained_on(make_recipe, simulate, clients):
    model = federated(make_recipe(), clients) if clients else make_recipe()
    with simulate(model) as designing, simulate(for_evaluation(model)) as evaluating:
        trained = evaluating.training.clients.data.training if clients else evaluating.training.records
        used = rows(designing.data.objective) | rows(designing.data.selection) | rows(trained)
        assert len(rows(evaluating.data.selection)) >= 10
        assert not rows(evaluating.data.selection) & used
        assert np.isfinite(
            evaluating.errors([Candidate(Noise(np.ones(evaluating.steps)))], Paths(0, 2))
        ).all()


def test_a_federated_study(make_recipe):
    model = federated(make_recipe(), 20)
    study = npl.compare(
        model,
        npl.Budget(rho=2),
        ["correlated"],
        repeats=2,
        private_data=model.public_clients,
        options=npl.Options(paths=2),
    )
    assert study.plans["correlated"].privacy_unit == "client"
    assert len({row.scenario for row in study.rows}) == 7
    assert len({row.mean for row in study.rows if (row.method, row.measure) == ("correlated", "loss")}) >= 6


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("half the learning rate", {"lr": 0.1}),
        ("twice the learning rate", {"lr": 0.4}),
        ("more weight decay", {"lr": 0.2, "weight_decay": 0.5 / (12 * 0.2)}),
    ],
)
def test_a_perturbed_optimizer_is_the_recipe_with_those_settings(make_recipe, simulate, name, settings):
    real = make_recipe(optimizer=lambda model: torch.optim.SGD(model.parameters(), momentum=0.5, **settings))
    with simulate(make_recipe()) as simulation:
        change = perturbations(simulation)[name]
    errors = []
    for model in (real, Variant(make_recipe(), (change,))):
        with simulate(model, "tracking") as simulation:
            errors.append(simulation.errors([Candidate(Noise(np.ones(12)))], Paths(0, 2)))
    assert errors[1] == pytest.approx(errors[0])


def test_perturbed_records(make_recipe, simulate):
    features, targets = 100 * torch.randn(1000, 5).double(), torch.randn(1000, 3).double()
    with simulate(make_recipe(loss=nn.MSELoss(), public_data=TensorDataset(features, targets))) as plain:
        relabelled, shifted = (perturbations(plain)[name](plain) for name in ("label noise", "feature shift"))
    assert (relabelled.training.records[1] != plain.data.training[1]).any(1).double().mean() == 0.1
    assert relabelled.data.selection is plain.data.selection
    for ours, theirs in (
        (shifted.training.records, plain.data.training),
        (shifted.data.selection, plain.data.selection),
    ):
        assert float((ours[0] - 0.9 * theirs[0]).std()) == pytest.approx(15, rel=0.1)


def test_token_ids_are_not_shifted(make_recipe, simulate):
    tokens = TensorDataset(torch.arange(40) % 3, torch.arange(40) % 3)
    with simulate(make_recipe(nn.Embedding(3, 3), public_data=tokens)) as simulation:
        assert {"label noise", "feature shift"} & set(perturbations(simulation)) == {"label noise"}
