import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import noiseplan as npl
from noiseplan.advice.learning_rate import TUNED_HARM
from noiseplan.integrations.opacus import make_private

BUDGET, SAMPLING = npl.Budget(rho=0.05), npl.FixedOrder(batch_size=50, records=500)
pytestmark = pytest.mark.filterwarnings("ignore:The recipe's learning rate", "ignore:The noise is so large")


def recipe(model=None, kind=torch.optim.SGD, rate=0.1, loss=None, clip=1.0, **settings):
    model = model or nn.Linear(20, 3)
    optimizer = kind([p for p in model.parameters() if p.requires_grad], lr=rate, **settings)
    return npl.Recipe(model, loss or nn.CrossEntropyLoss(), optimizer, steps=30, clip=clip, sampling=SAMPLING)


def test_the_closed_form_for_sgd():
    plan = npl.design(recipe(clip=0.5), BUDGET, "uniform")
    drift = 0.5 * plan.noise_multipliers[0] * 30**0.5 / 50
    assert plan.learning_rate == pytest.approx(0.19 * 5**0.2 / np.hypot(drift, 0.02 * 0.5), rel=5e-3)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.Adam, {}), (torch.optim.RMSprop, {})],
)
def test_real_noise_at_the_advised_rate_moves_the_weights_by_the_fitted_amount(kind, settings):
    model = nn.Linear(100, 100)
    described = recipe(model, kind, **settings)
    plan = npl.design(described, BUDGET, "correlated", options=npl.Options(bands=4))
    start, records = model.weight.detach().clone(), [torch.zeros(100)] * 500
    private, optimizer, loader = make_private(
        plan, model, described.optimizer, records, scale_lr="advised", clipping="ghost", insecure_seed=0
    )
    for batch in loader:
        (0 * private(batch)).mean().backward()
        optimizer.step()
    # The closed form takes the noise's variance as known, which Adam and RMSprop only estimate.
    assert (model.weight.detach() - start).std() == pytest.approx(TUNED_HARM, rel=0.35)


def test_the_advice_does_not_depend_on_the_recipe_s_own_rate():
    low, high = (npl.design(recipe(rate=rate, momentum=0.9), BUDGET).learning_rate for rate in (1e-4, 10))
    assert low == pytest.approx(high, rel=0.01)


def test_a_far_rate_is_warned_of_and_a_near_one_is_not():
    advised = npl.design(recipe(), BUDGET, "uniform").learning_rate
    for factor, words in (100, "100 times higher"), (0.01, "100 times lower"):
        with pytest.warns(UserWarning, match=words):
            assert words in npl.design(recipe(rate=factor * advised), BUDGET, "uniform").notes.verdict
    with warnings.catch_warnings(action="error"):
        npl.design(recipe(rate=3 * advised), BUDGET, "uniform")


def test_a_large_clip_gets_advice():
    small, large = (npl.design(recipe(clip=clip), BUDGET, "uniform").notes.verdict for clip in (1, 10))
    assert "use a clip of 1." in large
    assert "a clip of" not in small


def pretrained():
    model = nn.Sequential(nn.Linear(60, 40), nn.ReLU(), nn.Linear(40, 3))
    model[0].weight.detach().add_(0.06 * torch.randn(40, 1) * torch.randn(60))
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: recipe(pretrained()), "look pretrained"),
        (lambda: recipe(nn.ModuleDict({"lora_A": nn.Linear(9, 2, bias=False)})), "LoRA"),
        (lambda: recipe(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2))), "not on Embedding"),
        (lambda: recipe(nn.Sequential(*(nn.Linear(4, 4) for _ in range(7)))), "trains 7 layers"),
        (lambda: [recipe(), recipe(pretrained())], "look pretrained"),
    ],
)
def test_no_advice_without_evidence(build, reason):
    torch.manual_seed(0)
    plan = npl.design(build(), BUDGET, "uniform")
    assert plan.learning_rate is None
    assert reason in plan.notes.verdict


@pytest.mark.parametrize(
    "loss",
    [nn.MSELoss(), nn.SmoothL1Loss(), nn.functional.l1_loss, partial(nn.functional.huber_loss, delta=2)],
)
def test_a_regression_gets_a_lower_rate_and_is_told_of_its_targets(loss):
    usual, plan = (npl.design(recipe(loss=each), BUDGET, "uniform") for each in (None, loss))
    drift = plan.noise_multipliers[0] * 30**0.5 / 50
    assert plan.learning_rate == pytest.approx(0.06 * 5**0.2 / np.hypot(drift, 0.15), rel=5e-3)
    assert "noiseplan.standardise" in plan.notes.verdict
    assert "targets" not in usual.notes.verdict


def test_a_first_layer_with_no_bias_gets_the_same_rate():
    models = (nn.Linear(20, 3, bias=bias) for bias in (True, False))
    usual, plan = (npl.design(recipe(model), BUDGET, "uniform") for model in models)
    assert plan.learning_rate == usual.learning_rate


def test_a_new_head_on_frozen_pretrained_layers_gets_advice():
    model = pretrained()
    model[0].requires_grad_(False)
    assert npl.design(recipe(model), BUDGET, "uniform").learning_rate


@pytest.mark.parametrize(
    "start", [nn.init.kaiming_normal_, nn.init.xavier_uniform_, nn.init.orthogonal_, nn.init.zeros_]
)
def test_fresh_weights_never_look_pretrained(start):
    torch.manual_seed(0)
    for shape in [(1, 1), (2, 2), (1, 50), (50, 1), (10, 9), (10, 700), (200, 200)] * 3:
        start((layer := nn.Linear(*shape)).weight)
        assert recipe(layer)._problem().grounds().refusal is None


def test_the_rate_is_saved_and_is_dropped_with_the_sampling(tmp_path):
    plan = npl.design(recipe(), BUDGET, "uniform")
    plan.save(tmp_path / "plan.json")
    assert npl.Plan.load(tmp_path / "plan.json").learning_rate == plan.learning_rate > 0
    assert plan.recalibrated(replace(SAMPLING, batch_size=100)).learning_rate is None
    with pytest.raises(npl.NoiseplanError, match="learning_rate"):
        replace(plan, learning_rate=-1)
