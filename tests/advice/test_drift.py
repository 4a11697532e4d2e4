"""The advice on the rate, against what real torch optimizers do with a plan's noise."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim.lr_scheduler import LambdaLR

import noiseplan as npl
from noiseplan.allocate.correlated.fitting import step_variances
from noiseplan.allocate.response import Noise
from noiseplan.descriptions.problem import problem_of
from noiseplan.privacy.strategy import Strategy

STEPS, SIZE, BATCH, CLIP = 60, 2_000, 10, 0.5
BUDGET, IN_TURN = npl.Budget(rho=0.5), npl.FixedOrder(batch_size=BATCH, records=200)
OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1),
    "momentum": partial(optim.SGD, lr=0.1, momentum=0.9),
    "damped": partial(optim.SGD, lr=0.1, momentum=0.8, dampening=0.5),
    "nesterov": partial(optim.SGD, lr=0.1, momentum=0.8, nesterov=True),
    "adam": partial(optim.Adam, lr=0.01),
    "amsgrad": partial(optim.Adam, lr=0.01, amsgrad=True, betas=(0.8, 0.99)),
    "huge eps": partial(optim.Adam, lr=0.01, eps=10.0),
    "adamw": partial(optim.AdamW, lr=0.01),
    "rmsprop": partial(optim.RMSprop, lr=0.01),
    "rmsprop with momentum": partial(optim.RMSprop, lr=0.01, momentum=0.5, centered=True),
}


def warm_up(step):
    return min(1, (step + 1) / 15)


def recipe(optimizer, schedule=lambda step: 1, sampling=IN_TURN):
    model = nn.Linear(SIZE, 1, bias=False)
    built = optimizer(model.parameters())
    return npl.Recipe(
        model, nn.MSELoss(), built, LambdaLR(built, schedule), steps=STEPS, clip=CLIP, sampling=sampling
    )


def really_moved(optimizer, plan, schedule=lambda step: 1, scale=1.0):
    """On the plan's noise alone: the parameters' spread, and their mean response to a faint gradient."""
    white = np.random.default_rng(0).normal(size=(STEPS, SIZE))
    noise = plan.noise_multipliers[:, None] * np.linalg.solve(plan.strategy().toarray(), white) * CLIP / BATCH
    points = torch.zeros(2, SIZE, dtype=torch.float64, requires_grad=True)
    built = optimizer([points])
    scheduler = LambdaLR(built, lambda step: scale * schedule(step))
    for row in torch.tensor(noise):
        points.grad = torch.stack([row, row - 1e-6])
        built.step()
        scheduler.step()
    ends = points.detach().numpy()
    return ends[0].std(), (ends[1] - ends[0]).mean() / 1e-6


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_at_the_advised_rate_a_real_optimizer_drifts_as_under_uniform_noise_and_learns_faster(name):
    optimizer = OPTIMIZERS[name]
    uniform, plan = (npl.design(recipe(optimizer, warm_up), BUDGET, method) for method in ("uniform", "auto"))
    drift, speed = really_moved(optimizer, uniform, warm_up)
    new_drift, new_speed = really_moved(optimizer, plan, warm_up, plan.lr_scale)
    assert (uniform.lr_scale, plan.bands) == (1, 20)
    assert 2**-0.5 < new_drift / drift < 2**0.5  # As fine as rates are tuned.
    assert new_speed > 1.5 * speed
    assert (
        f"{plan.lr_scale:g} times the learning rate: make_private(..., scale_lr=True)" in plan.notes.verdict
    )


@pytest.mark.filterwarnings("ignore:The noise is so large")
@pytest.mark.parametrize("name", ["momentum", "adam", "rmsprop"])
@pytest.mark.parametrize("method", ["learning-rate", "linearized", "correlated"])
def test_where_the_rate_has_no_headroom_the_advice_keeps_the_speed_of_learning(name, method):
    optimizer, objective = OPTIMIZERS[name], "tracking" if method == "correlated" else "loss"
    model = recipe(
        optimizer, warm_up, IN_TURN if method == "correlated" else npl.AnyBatches(batch_size=BATCH)
    )
    uniform, plan = (npl.design(model, BUDGET, each, objective) for each in ("uniform", method))
    speed = really_moved(optimizer, uniform, warm_up)[1]
    assert really_moved(optimizer, plan, warm_up, plan.lr_scale)[1] == pytest.approx(speed, rel=0.15)


def test_the_drift_of_sgd_is_its_formula():
    drift = problem_of(recipe(OPTIMIZERS["sgd"], warm_up)).drift.motion(Noise(np.full(STEPS, 3.0))).drift
    rates = 0.1 * np.array([warm_up(step) for step in range(STEPS)])
    assert drift == pytest.approx(CLIP * 3 * np.linalg.norm(rates) / BATCH)


def test_step_variances_are_those_of_the_dense_inverse():
    rng = np.random.default_rng(0)
    multipliers = rng.uniform(1, 2, STEPS)
    dense = npl.design(recipe(OPTIMIZERS["adam"]), BUDGET).correlation
    for strategy in (Strategy.toeplitz([1, 0.6, 0.3], STEPS), dense):
        spread = multipliers[:, None] * np.linalg.inv(strategy.sparse().toarray())
        assert step_variances(Noise(multipliers, strategy)) == pytest.approx((spread**2).sum(1))


@pytest.mark.parametrize(("name", "gains"), [("sgd", False), ("rmsprop", False), ("momentum", True)])
def test_with_little_noise_only_momentum_gains_from_correlation(name, gains):
    model = recipe(OPTIMIZERS[name], sampling=npl.FixedOrder(batch_size=500, records=10_000))
    plan = npl.design(model, BUDGET)
    assert (plan.bands > 1, plan.lr_scale > 1, "larger in single steps" not in plan.notes.verdict) == (
        gains,
    ) * 3


def test_the_advice_does_not_multiply_strong_decoupled_decay():
    mild, firm, strong = (
        npl.design(recipe(partial(optim.AdamW, lr=0.01, weight_decay=decay)), BUDGET) for decay in (0, 0.4, 2)
    )
    assert mild.lr_scale > firm.lr_scale > strong.lr_scale == strong.bands == 1
    assert "divide weight_decay" in strong.notes.verdict


def test_a_list_gets_the_lowest_advice_and_is_refused_correlation_where_none_suits_all():
    models = [recipe(OPTIMIZERS[name]) for name in ("adam", "momentum")]
    plan = npl.design(models, BUDGET)
    uniform = npl.design(models[1], BUDGET, "uniform")
    drift = really_moved(OPTIMIZERS["momentum"], uniform)[0]
    assert really_moved(OPTIMIZERS["momentum"], plan, scale=plan.lr_scale)[0] == pytest.approx(drift, rel=0.1)
    assert plan.lr_scale > 2
    apart = npl.design(models, BUDGET, objective="tracking")
    assert (apart.bands, apart.lr_scale) == (1, 1)
    assert "design a plan for each" in apart.notes.verdict


def test_a_server_optimizer_gets_the_same_advice():
    central = recipe(OPTIMIZERS["adam"])
    federated = npl.Federated(
        *(central.model, central.loss, central.optimizer),
        public_clients=None,
        rounds=STEPS,
        clip=CLIP,
        sampling=IN_TURN,
        local_optimizer=optim.SGD(central.model.parameters(), 0.1),
    )
    plan = npl.design(federated, BUDGET)
    assert plan.lr_scale == npl.design(central, BUDGET).lr_scale > 2
    assert "PlanStrategy(..., scale_lr=True)" in plan.notes.verdict
