import json

import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression
from torch import nn
from torch.utils.data import TensorDataset

import noiseplan as npl
from noiseplan.study import baselines
from noiseplan.study.measuring.pretraining import best_fit, fitted
from noiseplan.study.measuring.variants import Variant, as_if_seen, for_evaluation, warm_start
from noiseplan.study.rows import ALONE, AS_DESIGNED, FLATTERED, WARM, Row

QUICK = {"methods": ["decay"], "repeats": 2, "perturb": False, "tune_rate": False}
ADVISED, DOUBTED, WARMED = "train on the public data alone", "not shown to beat training", "a warm start"


def said(text):
    return [words for words in (ADVISED, DOUBTED, WARMED) if words in text]


def test_training_alone_comes_close_to_least_squares(make_recipe, simulate):
    torch.manual_seed(0)
    features = torch.randn(400, 5, dtype=torch.float64)
    public = TensorDataset(features, features[:, :1] - 2 + torch.randn(400, 1) / 10)
    recipe = make_recipe(nn.Linear(5, 1).double(), loss=nn.MSELoss(reduction="sum"), public_data=public)
    with simulate(recipe) as simulation:
        point = best_fit(simulation)[1]
    exact = LinearRegression().fit(*simulation.data.training)
    assert point.numpy() == pytest.approx(np.append(exact.coef_, exact.intercept_), abs=0.02)


@pytest.mark.parametrize("clients", [0, 3, 20])
def test_a_warm_start_and_its_run_share_no_record_and_neither_sees_the_score(make_recipe, simulate, clients):
    model = recipe = make_recipe()
    if clients:
        parts = torch.utils.data.random_split(recipe.public_data, [120 // clients] * clients)
        model = npl.Federated(
            *(recipe.model, recipe.loss, recipe.optimizer),
            local_optimizer=torch.optim.SGD(recipe.model.parameters(), 0.1),
            public_clients=parts,
            rounds=2,
            clip=1,
            sampling=npl.AnyBatches(batch_size=4),
        )
    base, weights = for_evaluation(model), recipe.model[0].weight.clone()
    with simulate(base.then(lambda each: warm_start(0.1, each))) as warm:
        start = warm.training.parameters(warm.training.start(1))[0]
    with simulate(base) as cold, simulate(Variant(model, (as_if_seen,))) as seen:
        (inputs, targets), scored = cold.data.training, cold.data.selection[0]
        is_new = torch.isin(inputs[:, 0], warm.data.training[0][:, 0])
        assert start == pytest.approx(fitted(cold, (inputs[~is_new], targets[~is_new]), 0.1))
    assert 0.4 < is_new.double().mean() < 0.75
    assert is_new.sum() == len(warm.data.training[0])
    assert all(torch.equal(each.data.selection[0], scored) for each in (warm, seen))
    assert not torch.isin(scored, inputs).any()
    assert torch.isin(scored, seen.data.training[0]).all()
    assert torch.equal(weights, recipe.model[0].weight)


@pytest.mark.filterwarnings("ignore:The noise is so large")
def test_under_heavy_noise_the_verdict_and_the_reports_advise_the_public_data(make_recipe, tmp_path):
    plan = npl.design(make_recipe(steps=4), npl.Budget(rho=0.05), "decay")
    recipe = make_recipe(steps=4, records=400)
    study = npl.compare(recipe, plan.budget, plans={WARM: plan}, **QUICK | {"methods": []})
    assert said(study.verdict) == [ADVISED, WARMED]
    assert study.best in study.plans
    assert {row.method for row in study.rows} == {WARM}  # A user's plan may have any name.
    for name in ("r.json", "r.html"):
        study.save(tmp_path / name)
    saved = json.loads((tmp_path / "r.json").read_text())["baselines"]
    assert next(row["mean"] for row in saved if (row["method"], row["measure"]) == (ALONE, "accuracy")) > 0.85
    assert "scored on its training records" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(("records", "is_flattered"), [(10_000, True), (32, False)])
def test_few_public_records_are_not_advised_for_matching_a_run_on_just_them(
    make_recipe, records, is_flattered
):
    """With 40 features and 84 records, any learner is far from what 10,000 would teach it."""
    torch.manual_seed(0)
    features = torch.randn(120, 40, dtype=torch.float64)
    recipe = make_recipe(
        nn.Linear(40, 2).double(),
        lambda model: torch.optim.SGD(model.parameters(), 3),
        public_data=TensorDataset(features, (features.sum(1) > 0).long()),
        sampling=npl.FixedOrder(batch_size=32, records=records),
    )
    study = npl.compare(recipe, npl.Budget(rho=100), **QUICK)
    assert said(study.verdict) == [DOUBTED]
    flattered = [row for row in study.baselines if (row.scenario, row.measure) == (FLATTERED, "accuracy")]
    assert [row.against_mean > row.mean + 0.05 for row in flattered] == [True] * is_flattered


@pytest.mark.parametrize(
    ("alone", "flattered", "warm", "accuracy", "expected"),
    [
        ("worse", None, "unresolved", "unresolved", []),
        ("diverged", None, "diverged", "diverged", []),
        ("worse", None, "better", "unresolved", [WARMED]),
        ("as good", None, "as good", "as good", [ADVISED]),
        ("better", "worse", "worse", "unresolved", [DOUBTED]),
        ("better", "unresolved", "worse", "unresolved", [DOUBTED]),
        ("better", "better", "better", "worse", []),
    ],
)
def test_advice_needs_a_clear_outcome_that_costs_no_accuracy(alone, flattered, warm, accuracy, expected):
    outcomes = {(AS_DESIGNED, ALONE): alone, (AS_DESIGNED, WARM): warm, (FLATTERED, ALONE): flattered}
    rows = [
        Row(scenario, method, "auto", measure, outcome, *[0.5] * 6, 1, 1, None, False)
        for (scenario, method), deciding in outcomes.items()
        for measure, outcome in (("loss", deciding), ("accuracy", accuracy))
        if deciding
    ]
    assert said(" ".join(baselines.advice(rows))) == expected
