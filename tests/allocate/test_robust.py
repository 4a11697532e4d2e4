import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import minimize, minimize_scalar
from torch import nn, optim
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import TensorDataset

import noiseplan as npl
from noiseplan.allocate.correlated.fitting import predicted_error
from noiseplan.allocate.methods import METHODS
from noiseplan.allocate.response import Candidate, Noise, Paths
from noiseplan.allocate.robust.designer import ROBUST_METHODS
from noiseplan.allocate.robust.minimax import robust_schedule
from noiseplan.allocate.schedules.square_root import square_root_noise
from noiseplan.allocate.spending import Spending
from noiseplan.descriptions.problem import problem_of
from noiseplan.errors import DivergenceError
from noiseplan.simulate.simulation import Simulation

ONE, EPSILON = npl.Budget(rho=1), npl.Budget(epsilon=3, delta=1e-5)
ANY, FIXED = npl.AnyBatches(batch_size=16), npl.FixedOrder(batch_size=16, records=64)
POISSON = npl.Poisson(batch_size=16, records=40)
FORGETTING, REMEMBERING = npl.Linear([0, 1 / 3]), npl.Linear([0, 1])
FEW = npl.Options(paths=2)


def sgd(rate=0.05, **settings):
    return lambda model: optim.SGD(model.parameters(), rate, **settings)


def restart_at(step):
    return lambda optimizer: LambdaLR(optimizer, lambda now: 0.1 if now < step else 1)


def stated_ratios(plan):
    """The worst ratio of the plan, and of uniform noise."""
    return [*map(float, re.search(r"is ([\d.]+) with .* against ([\d.]+) with", plan.notes.verdict).groups())]


def solve(gains, spending):
    """The robust charges, and the coefficients of each model's ratio in one over the charges."""
    own = [square_root_noise(row, spending) for row in gains]
    least = [row @ (1 / spending.charges(noise)) for row, noise in zip(gains, own, strict=True)]
    return spending.charges(robust_schedule(gains, own, spending)), gains / np.c_[least]


@pytest.mark.parametrize("method", ["auto", "linearized"])
@pytest.mark.parametrize("floor", [None, 1 / 10])
def test_two_steps_balance_at_sixteen_fifteenths(method, floor):
    plan = npl.design([FORGETTING, REMEMBERING], ONE, method, floor=floor)
    assert plan.charges == pytest.approx([3 / 8, 5 / 8], rel=1e-9)
    assert FORGETTING.error(plan.charges) / (8 / 9) == pytest.approx(16 / 15, rel=1e-9)
    assert REMEMBERING.error(plan.charges) / 2 == pytest.approx(16 / 15, rel=1e-9)
    assert stated_ratios(plan) == [1.067, 1.25]
    assert "On model 2 it is 6.7% worse than uniform" in plan.notes.verdict
    assert (plan.notes.evidence, plan.notes.gain.estimate) == ("exact", pytest.approx(1 - 64 / 75))


def test_scale_order_repeats_and_models_in_between_change_nothing():
    loud, between, deaf = npl.Linear([0, 1], 1e6), npl.Linear([0, 0.6]), npl.Linear([0, 1], 0)
    plan = npl.design((loud, between, FORGETTING, deaf, FORGETTING), ONE)
    assert plan.charges == pytest.approx([3 / 8, 5 / 8], rel=1e-8)
    assert npl.design([deaf, deaf], ONE).notes.method == "uniform"


def test_a_list_of_one_is_that_model():
    assert npl.design([FORGETTING], ONE, "pb-amd") == npl.design(FORGETTING, ONE, "pb-amd")


def test_opposite_models_leave_uniform_noise():
    plan = npl.design([FORGETTING, npl.Linear([0, 3])], ONE)
    assert (plan.notes.method, stated_ratios(plan)) == ("uniform", [1.25, 1.25])
    assert plan.notes.verdict.startswith("Uniform is as good here")


@pytest.mark.parametrize("seed", range(24))
def test_a_general_solver_finds_the_same_worst_ratio(seed):
    rng = np.random.default_rng(seed)
    sampling, floor = [ANY, FIXED][seed % 2], [1e-9, 0.05][seed // 2 % 2]
    gains = np.exp(rng.normal(size=(rng.integers(2, 9), 10)) * rng.choice([0.1, 1, 3]))
    gains[:, 1:] *= rng.random((len(gains), 9)) > 0.2 * (seed % 3)
    charges, relative = solve(gains, Spending(sampling, ONE, 10, floor))
    groups = np.arange(10) % sampling.period() == np.c_[: sampling.period()]
    limits = [lambda x: x[-1] - np.log(relative @ np.exp(-x[:-1])), lambda x: 1 - groups @ np.exp(x[:-1])]
    general = minimize(
        lambda x: x[-1],
        np.append(np.full(10, np.log(0.1)), 5),
        method="SLSQP",
        bounds=[(np.log(floor), 0)] * 10 + [(0, None)],
        constraints=[{"type": "ineq", "fun": limit} for limit in limits],
        options={"ftol": 1e-12, "maxiter": 500},
    )
    assert (relative @ (1 / charges)).max() == pytest.approx(np.exp(general.fun), rel=1e-6)
    assert charges.min() >= floor * (1 - 1e-12)
    assert (groups @ charges).max() == pytest.approx(1)


@pytest.mark.parametrize("other", [1, 4])
def test_under_poisson_sampling_it_is_near_a_search_with_the_real_accountant(other):
    spending = Spending(POISSON, EPSILON, 12, 1e-6)
    late = np.arange(12) >= 6
    charges, relative = solve(np.array([np.where(late, 100, 1), np.where(late, other, 1)]), spending)

    def worst(charges):
        return (relative @ (1 / charges)).max()

    search = minimize_scalar(
        lambda jump: worst(spending.charges(spending.noise(np.exp(jump * late)))),
        bounds=(0, 2),
        options={"xatol": 0.01},
    )
    assert worst(charges) == pytest.approx(search.fun, rel=0.01)
    assert worst(charges) < 0.95 * worst(spending.charges(spending.uniform))


@pytest.mark.parametrize("sampling", [ANY, FIXED, POISSON], ids=lambda sampling: type(sampling).__name__)
@pytest.mark.parametrize("method", ROBUST_METHODS)
def test_every_method_spends_the_budget_under_every_sampling(method, sampling, make_recipe, tmp_path):
    recipes = [make_recipe(scheduler=restart_at(step), sampling=sampling, steps=4) for step in (1, 3)]
    if method == "correlated" and sampling == ANY:
        with pytest.raises(npl.NoiseplanError, match="separation"):
            npl.design(recipes, EPSILON, method)
        return
    plan = npl.design(recipes, EPSILON, method, "tracking", floor=2e-3, options=FEW)
    assert 0.99 * 3 <= npl.certify(plan.noise_multipliers, sampling, 1e-5, bands=plan.bands).epsilon <= 3
    assert plan.charges.min() >= 2e-3 * (1 - 1e-12)
    assert plan.bands == ({ANY: 1, FIXED: 4, POISSON: 2}[sampling] if method in ("auto", "correlated") else 1)
    assert ("Simulated on 2 models" in plan.notes.verdict) == (method in ("auto", "correlated"))
    assert ("was not simulated" in plan.notes.verdict) == (method == "linearized")
    plan.save(tmp_path / "plan.json")
    assert npl.Plan.load(tmp_path / "plan.json") == plan


@pytest.mark.parametrize("method", ["linearized", "auto"])
def test_the_stated_ratios_hold_in_fresh_simulations(method, make_recipe, simulate):
    recipes = [make_recipe(optimizer=sgd(), scheduler=restart_at(step)) for step in (6, 10)]
    robust = npl.design(recipes, ONE, method, "tracking")
    plans = [robust, npl.design(recipes, ONE, "uniform")]
    plans += [npl.design(recipe, ONE, "linearized", "tracking") for recipe in recipes]
    table = []
    for own, recipe in enumerate(recipes, 2):
        with simulate(recipe, "tracking") as simulation:
            errors = simulation.errors(
                [Candidate(Noise(plan.noise_multipliers)) for plan in plans], Paths(77, 128)
            )
        table.append(errors.mean((1, 2, 3)) / errors[own].mean())
    worst = np.max(table, 0)
    assert worst[:2] == pytest.approx(stated_ratios(robust), rel=0.06)
    assert worst[0] < 0.85 * worst[1:].min()
    assert robust.notes.evidence == "public-data"


def test_federations_that_differ_in_participation_share_a_correlated_plan():
    torch.manual_seed(0)
    model, features = nn.Linear(5, 3), torch.randn(120, 5)
    clients = [TensorDataset(part, part[:, :3].argmax(1)) for part in features.split(6)]
    federations = [
        npl.Federated(
            model,
            nn.CrossEntropyLoss(),
            optim.SGD(model.parameters(), 0.2),
            public_clients=clients[:count],
            rounds=8,
            clip=0.2,
            sampling=npl.FixedOrder(batch_size=cohort, records=24),
            local_optimizer=optim.SGD(model.parameters(), 0.1),
        )
        for cohort, count in [(4, 20), (6, 12)]
    ]
    plan = npl.design(federations, ONE, "correlated", options=FEW)
    assert (plan.privacy_unit, plan.sampling, plan.bands) == ("client", federations[0].sampling, 4)
    assert plan.lr_scale > 1
    assert plan.notes.verdict.startswith("No clear gain")  # So few held-out records cannot show one.
    assert plan.recalibrated(federations[1].sampling).rho == pytest.approx(1)
    with pytest.raises(npl.NoiseplanError, match="agree on privacy_unit"):
        npl.design([npl.Linear(np.ones(8)), replace(federations[0], clip=1)], ONE)


def test_auto_keeps_uniform_noise_for_flat_recipes(make_recipe):
    plan = npl.design([make_recipe(optimizer=sgd(rate)) for rate in (0.02, 0.05)], ONE, objective="tracking")
    assert (plan.notes.method, np.ptp(plan.noise_multipliers)) == ("uniform", 0)


def test_a_correlated_plan_balances_models_that_want_different_ones(make_recipe):
    settings = {"public_data": None, "steps": 24, "sampling": npl.FixedOrder(batch_size=8, records=64)}
    optimizers = sgd(momentum=0.9), sgd(momentum=0.9), sgd(0.5, weight_decay=1)
    recipes = [make_recipe(optimizer=optimizer, **settings) for optimizer in optimizers]
    plans = [npl.design(model, ONE, "correlated") for model in (recipes, *recipes)]
    noises = [Noise(plan.noise_multipliers, plan.correlation) for plan in plans]
    factors = [problem_of(recipe).unsimulated.prior(24) for recipe in recipes]
    errors = np.array([[predicted_error(factor, noise) for factor in factors] for noise in noises])
    table = errors / errors[1:].diagonal()
    assert table[0] == pytest.approx(stated_ratios(plans[0])[0], rel=0.01)
    assert table[0].max() < 0.9 * table[1:].max(1).min()
    assert (plans[0].bands, plans[0].notes.evidence, plans[0].notes.gain) == (8, "optimizer-only", None)


def test_the_first_sampling_is_certified_and_every_one_limits_the_bands(make_recipe):
    samplings = npl.FixedOrder(batch_size=8, records=64), FIXED, ANY
    recipes = [make_recipe(public_data=None, sampling=sampling) for sampling in samplings]
    plan = npl.design(recipes[:2], ONE)
    assert (plan.sampling, plan.bands) == (samplings[0], 4)
    assert f"only for the first's, {samplings[0]}" in plan.notes.verdict
    assert npl.design(recipes, ONE).bands == 1
    with pytest.raises(npl.NoiseplanError, match=r"Model 3 of the list.*separation"):
        npl.design(recipes, ONE, "correlated")


def test_the_largest_model_limits_the_noise_memory(make_recipe):
    recipes = [make_recipe(nn.Linear(5, size), public_data=None, sampling=FIXED) for size in (3, 6)]
    assert npl.design(recipes, ONE, options=npl.Options(noise_memory=36 * 4)).bands == 2
    with pytest.raises(npl.NoiseplanError, match="noise_memory"):
        npl.design(recipes, ONE, options=npl.Options(noise_memory=36 * 4, bands=3))


def test_mixed_kinds_claim_the_weakest_evidence_and_keep_the_recipes_floor(make_recipe, capsys):
    recipes = [make_recipe(clip=1, scheduler=restart_at(8), **data) for data in ({}, {"public_data": None})]
    plan = npl.design([npl.Linear(np.full(12, 0.9)), *recipes], ONE, progress=True)
    assert (plan.notes.evidence, plan.notes.floor) == ("optimizer-only", pytest.approx(1e-3 / 12))
    assert "optimizer alone for 1 of them" in plan.notes.verdict
    assert "Simulating up to" in capsys.readouterr().err


def test_auto_does_without_a_derivative_that_overflows(make_recipe, monkeypatch):
    def explode(*arguments):
        raise DivergenceError("It overflows.")

    monkeypatch.setattr(Simulation, "propagation", explode)
    recipes = [make_recipe(sampling=FIXED), make_recipe(optimizer=sgd(), sampling=FIXED)]
    assert npl.design(recipes, ONE, objective="tracking", options=FEW).bands == 4
    with pytest.raises(DivergenceError, match="Model 1 of the list: It overflows"):
        npl.design(recipes, ONE, "linearized")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"steps": 13}, "agree on steps: model 1 has 12, and model 2 has 13"),
        ({"clip": 2}, "agree on clip"),
        ({"smooth_clip": True}, "agree on smooth_clip"),
        ({"loss": nn.CrossEntropyLoss(reduction="sum")}, "agree on loss reduction"),
        ({"optimizer": sgd(50, weight_decay=1)}, "Model 2 of the list: The design run diverges"),
    ],
)
def test_recipes_that_cannot_share_a_plan(settings, cause, make_recipe):
    with pytest.raises(npl.NoiseplanError, match=cause):
        npl.design([make_recipe(), make_recipe(**settings)], ONE)


@pytest.mark.parametrize(
    ("models", "cause"),
    [([], "from 1 to 100"), ([FORGETTING] * 101, "from 1 to 100"), ([FORGETTING, [FORGETTING]], "Model 2")],
)
def test_bad_lists(models, cause):
    with pytest.raises(npl.NoiseplanError, match=cause):
        npl.design(models, ONE)


@pytest.mark.parametrize("method", sorted(set(METHODS) - set(ROBUST_METHODS)))
def test_methods_for_one_model_are_refused(method):
    with pytest.raises(npl.NoiseplanError, match="choose from: auto"):
        npl.design([FORGETTING, REMEMBERING], ONE, method)
