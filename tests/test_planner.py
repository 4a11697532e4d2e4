import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim.lr_scheduler import LambdaLR

import noiseplan as npl
from noiseplan.allocate.methods import METHODS
from noiseplan.allocate.response import Candidate, Noise, Paths
from noiseplan.simulate.simulation import Simulation

RHO, EPSILON = npl.Budget(rho=0.5), npl.Budget(epsilon=3, delta=1e-5)
SAMPLINGS = [
    npl.AnyBatches(batch_size=16),
    npl.FixedOrder(batch_size=16, records=50),
    npl.Poisson(batch_size=16, records=64),
]


def restart(optimizer):
    return LambdaLR(optimizer, lambda step: 0.1 if step < 8 else 1)


def slow_sgd(model):
    return optim.SGD(model.parameters(), 0.05)


@pytest.mark.parametrize("sampling", SAMPLINGS, ids=lambda sampling: type(sampling).__name__)
@pytest.mark.parametrize("method", METHODS)
def test_every_method_spends_the_budget_under_every_sampling(method, sampling, make_recipe, tmp_path):
    recipe = make_recipe(scheduler=restart, sampling=sampling, steps=10)
    if method == "correlated" and isinstance(sampling, npl.AnyBatches):
        with pytest.raises(npl.NoiseplanError, match="separation"):
            npl.design(recipe, EPSILON, method)
        return
    objective = "tracking" if method == "auto" else "loss"  # In the loss, so short a run shows no gain.
    plan = npl.design(recipe, EPSILON, method, objective, floor=1e-3, options=npl.Options(paths=2))
    assert 0.99 * 3 <= npl.certify(plan.noise_multipliers, sampling, 1e-5, bands=plan.bands).epsilon <= 3
    assert plan.charges.min() >= 1e-3 * (1 - 1e-12)
    bands = {npl.AnyBatches: 1, npl.FixedOrder: 3, npl.Poisson: 2}[type(sampling)]
    assert plan.bands == (bands if method in ("auto", "correlated") else 1)
    plan.save(tmp_path / "plan.json")
    assert npl.Plan.load(tmp_path / "plan.json") == plan


@pytest.mark.parametrize(
    "method", ["learning-rate", "geometric", "linearized", "nonlinear", "pb-amd", "auto"]
)
def test_a_restart_moves_the_budget_to_the_fast_steps(method, make_recipe, simulate):
    recipe = make_recipe(optimizer=slow_sgd, scheduler=restart, smooth_clip=True)
    plan, uniform = (npl.design(recipe, RHO, name, "tracking") for name in (method, "uniform"))
    with simulate(recipe, "tracking") as simulation:
        errors = simulation.errors(
            [Candidate(Noise(each.noise_multipliers)) for each in (plan, uniform)], Paths(77, 64)
        )
    # With no contraction the best ratio is (8 * 0.1 + 4)^2 / (12 * (8 * 0.01 + 4)) = 0.47.
    assert errors[0].mean() / errors[1].mean() == pytest.approx(0.47, abs=0.04)


def test_auto_keeps_uniform_noise_on_a_flat_recipe(make_recipe):
    plan = npl.design(make_recipe(optimizer=slow_sgd), RHO, objective="tracking")
    assert np.ptp(plan.noise_multipliers) == 0
    assert (plan.notes.method, plan.notes.requested, plan.lr_scale) == ("uniform", "auto", 1)
    assert plan.notes.verdict.startswith("Uniform is as good here")


def test_the_rules_follow_their_formulas(make_recipe):
    recipe = make_recipe(
        optimizer=lambda model: optim.SGD(model.parameters(), 0.5, weight_decay=0.4),
        scheduler=restart,
        public_data=None,
    )
    rates = np.where(np.arange(12) < 8, 0.05, 0.5)
    decayed = np.array([rates[step] * np.prod(1 - 0.4 * rates[step + 1 :]) for step in range(12)])
    for method, weights in [("learning-rate", rates), ("decay", decayed), ("linearized", decayed)]:
        assert npl.design(recipe, RHO, method).charges == pytest.approx(0.5 * weights / weights.sum())


def test_geometric_finds_the_growth_of_a_contraction():
    charges = npl.design(npl.Linear(np.full(11, np.exp(-0.275))), RHO, "geometric").charges
    assert np.log(charges[-1] / charges[0]) == pytest.approx(2.75)


def test_a_step_with_no_learning_rate_still_gets_finite_noise(make_recipe):
    recipe = make_recipe(scheduler=lambda optimizer: LambdaLR(optimizer, lambda step: step / 12))
    assert npl.design(recipe, RHO, "learning-rate").charges[0] == pytest.approx(1e-3 * 0.5 / 12)


@pytest.mark.parametrize("steps", [40, 3000])
def test_without_public_data_the_plan_says_so(steps, make_recipe):
    plan = npl.design(
        make_recipe(public_data=None, sampling=npl.FixedOrder(batch_size=10, records=80), steps=steps), RHO
    )
    assert (plan.bands, plan.notes.evidence, plan.notes.gain) == (8, "optimizer-only", None)
    assert "optimizer alone" in plan.notes.verdict


def test_bands_respect_the_noise_memory(make_recipe):
    recipe = make_recipe(
        nn.Linear(5, 3), public_data=None, sampling=npl.FixedOrder(batch_size=10, records=100)
    )
    assert npl.design(recipe, RHO, options=npl.Options(noise_memory=3 * 18 * 4 + 1)).bands == 4
    assert npl.design(recipe, RHO, options=npl.Options(noise_memory=10)).bands == 1
    assert npl.design(recipe, RHO, "correlated", options=npl.Options(bands=3)).bands == 3


def test_a_floor_that_bands_cannot_pay_for_rules_them_out(make_recipe):
    recipe = make_recipe(public_data=None, sampling=SAMPLINGS[2])
    floor = 0.95 * npl.design(recipe, EPSILON, "uniform").charges[0]
    assert npl.design(recipe, EPSILON, floor=floor).bands == 1
    with pytest.raises(npl.NoiseplanError, match="floor"):
        npl.design(recipe, EPSILON, "correlated", floor=floor)


def test_the_seed_alone_decides_the_design(make_recipe):
    recipe, plans = make_recipe(), []
    for seed, progress in [(1, False), (1, True), (2, False)]:
        torch.manual_seed(len(plans))
        plans.append(npl.design(recipe, RHO, "nonlinear", seed=seed, progress=progress).charges.tolist())
    assert plans[0] == plans[1] != plans[2]


def test_the_cost_is_announced_on_stderr(make_recipe, capsys):
    npl.design(make_recipe(), RHO, "linearized", options=npl.Options(paths=3), progress=True)
    printed = capsys.readouterr()
    assert (printed.out, "up to 12 runs" in printed.err) == ("", True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"method": "best"}, "method must be one of .*'best'"),
        ({"objective": "accuracy"}, "objective must be"),
        ({"seed": -1}, "seed"),
        ({"floor": float("nan")}, "floor"),
        ({"floor": 5}, "exceeds the budget"),
        ({"budget": 2.0}, "Budget"),
        ({"budget": RHO}, "epsilon"),
        ({"model": "model.pt"}, "a Recipe, a Linear or a Federated"),
        ({"model": torch.nn.Linear(2, 2)}, "bare model"),
        ({"options": {"paths": 2}}, "Options"),
        ({"options": npl.Options(bands=5)}, "at most 4 bands"),
        ({"options": npl.Options(bands=2), "method": "decay"}, "independent noise"),
        ({"options": npl.Options(bands=1), "method": "correlated"}, "at least 2 bands"),
        ({"options": npl.Options(noise_memory=1), "method": "correlated"}, "noise_memory"),
        ({"options": npl.Options(memory=1000)}, "memory limit"),
    ],
)
def test_bad_requests_are_refused_before_any_simulation(arguments, cause, make_recipe, monkeypatch):
    monkeypatch.delattr(Simulation, "check_convergence")
    with pytest.raises(npl.NoiseplanError, match=cause):
        npl.design(**{"model": make_recipe(sampling=SAMPLINGS[2]), "budget": EPSILON} | arguments)


def test_linear_designs_import_no_torch():
    code = "import sys, noiseplan as n; n.design(n.Linear([0, 2]), n.Budget(rho=1))\n"
    code += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_design_runs_on_the_models_device(make_recipe):
    model = nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.1), nn.Linear(8, 3)).double().cuda()
    plan = npl.design(make_recipe(model, slow_sgd, restart, sampling=SAMPLINGS[1]), RHO, objective="tracking")
    assert plan.notes.gain.low > 0.3
