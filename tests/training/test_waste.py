"""A run that could only waste its budget is stopped, or at least says so."""

import math
import warnings

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import TensorDataset

import noiseplan as npl
from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus import make_private
from noiseplan.training.checks.signal import SignalWatch

from ..support.plans import plan_of

PLAN = plan_of(npl.Poisson(batch_size=50, records=200), 20, sigma=2.0)
INPUTS = torch.randn(200, 5, generator=torch.Generator().manual_seed(0))
LABELS = INPUTS[:, :3].argmax(1)


def private(rate=0.1, plan=PLAN, inputs=INPUTS, labels=LABELS, model=None, kind=torch.optim.SGD, **options):
    model = model or nn.Linear(5, 3)
    return make_private(plan, model, kind(model.parameters(), rate), TensorDataset(inputs, labels), **options)


def train(model, optimizer, loader, loss=cross_entropy, after=lambda: None):
    for inputs, labels in loader:
        optimizer.zero_grad()
        loss(model(inputs), labels).backward()
        optimizer.step()
        after()


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_weights_that_are_of_no_use_spend_nothing(value):
    model, optimizer, loader = private()
    with torch.no_grad():
        model.bias[0] = value  # as if loaded after make_private
    with pytest.raises(NoiseplanError, match="bias is NaN or infinite"):
        train(model, optimizer, loader)
    assert optimizer.epsilon_spent() == 0
    with pytest.raises(NoiseplanError, match="bias is NaN or infinite"):
        private(model=model.to_standard_module())


def test_a_frozen_nan_is_refused_and_an_infinite_mask_is_not():
    (model := nn.Linear(5, 3)).register_buffer("mask", torch.tensor(-math.inf))
    private(model=model)[0].to_standard_module().mask.fill_(math.nan)
    with pytest.raises(NoiseplanError, match="mask is NaN"):
        private(model=model)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rate": math.nan}, "learning rate is nan"),
        ({"rate": 1e30}, "overflow"),
        ({"kind": lambda own, rate: torch.optim.Adam(own, rate, capturable=True)}, "fails on a trial step"),
    ],
)
def test_an_update_that_cannot_work_spends_nothing(options, words):
    run = private(**options)
    with pytest.raises(NoiseplanError, match=words):
        train(*run)
    assert run[1].steps_taken == 0


def test_a_rate_of_zero_warns_before_the_first_step_and_stops_the_second():
    run = private(0.0)
    with (
        pytest.warns(UserWarning, match="is 0 at step 1"),
        pytest.raises(NoiseplanError, match="is 0 at step 2"),
    ):
        train(*run)
    assert run[1].steps_taken == 1


@pytest.mark.filterwarnings("error")
def test_a_warm_up_may_start_at_zero_if_it_is_stepped():
    run, stuck = private(), private()
    scheduler, _ = (LambdaLR(each[1], lambda step: min(step / 5, 1)) for each in (run, stuck))
    train(*run, after=scheduler.step)
    with pytest.raises(NoiseplanError, match="step its scheduler"):
        train(*stuck)
    assert (run[1].steps_taken, stuck[1].steps_taken) == (20, 1)


def test_a_schedule_that_ends_early_warns_and_keeps_the_model():
    run = private()
    with pytest.warns(UserWarning, match="is 0 at step 11"):
        train(*run, after=LambdaLR(run[1], lambda step: step < 10).step)
    assert run[1].steps_taken == 20


def test_a_run_stops_at_the_step_in_which_its_weights_overflow():
    run = private(kind=lambda own, rate: torch.optim.SGD(own, rate, weight_decay=1e6))
    with pytest.raises(NoiseplanError, match=r"after step [45] of 20"):
        train(*run)
    with pytest.raises(NoiseplanError, match="NaN or infinite"):
        train(*run)
    assert run[1].steps_taken <= 5


@pytest.mark.parametrize(
    ("options", "loss"),
    [
        ({"inputs": INPUTS.index_fill(1, torch.tensor(2), math.nan)}, cross_entropy),
        ({"labels": torch.full((200,), -100)}, cross_entropy),
        ({}, lambda outputs, labels: cross_entropy(outputs.round(), labels)),
        ({"model": nn.Linear(5, 1), "labels": 0 * LABELS}, cross_entropy),
    ],
    ids=["a NaN column", "ignored labels", "round", "one logit"],
)
def test_a_run_with_no_signal_says_so(options, loss):
    with pytest.warns(UserWarning, match="carries no signal"):
        train(*private(insecure_seed=0, **options), loss)


@pytest.mark.parametrize("bands", [1, 4])
def test_the_watch_tells_noise_from_a_faint_signal_and_does_so_early(bands, recwarn):
    plan = plan_of(npl.FixedOrder(batch_size=1000, records=8000), 200, bands)
    spread = (
        torch.tensor(plan.clip * plan.noise_multipliers[:, None])
        * torch.tensor(plan.strategy().toarray()).inverse()
    )
    for signal, expected in [(0.0, 30), (0.04, 0)]:
        recwarn.clear()
        warnings.simplefilter("always")
        for seed in range(30):
            noise = (
                spread[:50] @ torch.randn(200, 500, generator=torch.Generator().manual_seed(seed)).double()
            )
            watch = SignalWatch(plan, "")
            for step, release in enumerate(noise + signal * 1000 * plan.clip / 500**0.5):
                watch.observe(step, release)
        assert sum("no signal" in str(each.message) for each in recwarn) == expected
