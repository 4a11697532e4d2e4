import numpy as np
import pytest
import torch
from torch import optim

from noiseplan.advice.optimizer.closed_form import RELAXATIONS, OptimizerAlone
from noiseplan.advice.optimizer.hyperparameters import read_groups

STEPS = 9
# With a huge eps the adaptive optimizers have the fixed preconditioner that the closed form assumes.
OPTIMIZERS = {
    "sgd": (optim.SGD, {"lr": 0.3, "weight_decay": 0.5}, 1),
    "damped": (optim.SGD, {"lr": 0.3, "momentum": 0.8, "dampening": 0.4, "weight_decay": 0.2}, 1),
    "nesterov": (optim.SGD, {"lr": 0.3, "momentum": 0.8, "nesterov": True, "weight_decay": 0.2}, 1),
    "adamw": (optim.AdamW, {"lr": 0.3, "weight_decay": 0.5, "eps": 1e9}, 1e9),
    "rmsprop": (optim.RMSprop, {"lr": 0.3, "momentum": 0.6, "eps": 1e9}, 1e9),
}


def build(name):
    kind, settings, _ = OPTIMIZERS[name]
    point = torch.zeros(STEPS, dtype=torch.float64, requires_grad=True)
    optimizer = kind([point], **settings)
    return point, optimizer, optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS + 1)


def impulse_responses(name):
    """[t, s]: iterate s of real torch.optim after a unit gradient at step t."""
    point, optimizer, scheduler = build(name)
    iterates = []
    for impulse in torch.eye(STEPS).double():
        point.grad = impulse
        optimizer.step()
        scheduler.step()
        iterates.append(point.detach().numpy() * OPTIMIZERS[name][2])
    return np.array(iterates).T


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_gains_and_prior_match_torchs_impulse_responses(name):
    closed, responses = OptimizerAlone(read_groups(*build(name)[1:], STEPS)), impulse_responses(name)
    assert closed.sensitivities == pytest.approx(responses[:, -1] ** 2, rel=1e-6)
    assert closed.prior(STEPS)[:, len(RELAXATIONS) :] == pytest.approx(responses / STEPS**0.5, rel=1e-6)


def test_a_narrow_prior_estimates_the_exact_one():
    optimizer = optim.SGD([torch.zeros(1, requires_grad=True)], 0.1, momentum=0.9)
    closed = OptimizerAlone(read_groups(optimizer, None, 500))
    exact, narrow = (factor @ factor.T for factor in (closed.prior(500), closed.prior(400)))
    assert np.linalg.norm(narrow - exact) < 0.2 * np.linalg.norm(exact)
