"""Several optimizers that share out the parameters."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus import make_private

from ..support.loops import flat, named_plan, train_step

PLAN = named_plan("fixed-correlated", lr_scale=2.0)
KINDS = [(torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}), (torch.optim.AdamW, {"lr": 0.01})]


def built():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
    shares = [[p for p in model.parameters() if p.ndim == rank] for rank in (2, 1)]
    return model, [kind(share, **options) for (kind, options), share in zip(KINDS, shares, strict=True)]


def private(model, optimizers, **options):
    data = list(zip(torch.randn(18, 5), torch.arange(18) % 3, strict=True))
    return make_private(PLAN, model, optimizers, data, insecure_seed=0, **options)


def test_each_applies_its_part_of_the_one_release_under_its_own_scheduler():
    (twin, twins), (model, optimizers) = built(), built()
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each[1], 0.5) for each in (optimizers, twins)]
    for group in (group for each in twins for group in each.param_groups):
        group["lr"] *= PLAN.lr_scale
    _, optimizer, loader = private(model, optimizers, scale_lr=True)
    for batch in loader:
        train_step(model, optimizer, batch)
        for own, other in zip(model.parameters(), twin.parameters(), strict=True):
            other.grad = own.grad.clone()
        for each in (*twins, *schedulers):
            each.step()
    assert flat(model) == pytest.approx(flat(twin), abs=1e-6)
    assert optimizer.epsilon_spent() == PLAN.epsilon


def test_a_run_resumes():
    model, optimizer, loader = private(*built())
    for batch in loader:
        train_step(model, optimizer, batch)
        if optimizer.steps_taken == 4:
            resumed = private(*built())
            resumed[0].load_state_dict(model.state_dict())
            resumed[1].load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for batch in resumed[2]:
        train_step(*resumed[:2], batch)
    assert np.array_equal(flat(resumed[0]), flat(model))
    model, both = built()
    single = private(model, torch.optim.SGD([p for each in both for p in each.param_groups[0]["params"]]))[1]
    with pytest.raises(NoiseplanError, match="does not fit this optimizer"):
        single.load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        (lambda model, both: [], "nothing to train"),
        (lambda model, both: both[:1], "'0.bias' requires a gradient"),
        (lambda model, both: [*both, torch.optim.SGD([model[0].bias])], "exactly one"),
        (lambda model, both: [both[0], "adam"], "not str"),
    ],
)
def test_lists_that_do_not_share_out_the_parameters(listed, message):
    model, both = built()
    with pytest.raises(NoiseplanError, match=message):
        private(model, listed(model, both))
