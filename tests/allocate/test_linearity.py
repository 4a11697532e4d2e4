import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import noiseplan as npl
from noiseplan.allocate.linearity import check_propagation
from noiseplan.allocate.response import Candidate, Noise, Paths
from noiseplan.descriptions.problem import problem_of

STEPS, SIZE, BATCH, CLIP = 40, 30, 50, 100.0
UNIT = Noise(np.full(STEPS, 0.05))


class Location(nn.Module):
    def __init__(self):
        super().__init__()
        self.centre = nn.Parameter(torch.zeros(SIZE, dtype=torch.float64))

    def forward(self, inputs):
        return inputs + self.centre


def location(loss, rate, clip=CLIP):
    """Estimates the centre of a cloud: its mean under a squared loss, its median under an absolute one."""
    model, generator = Location(), torch.Generator().manual_seed(0)
    cloud = torch.randn(200, SIZE, generator=generator, dtype=torch.float64)
    return npl.Recipe(
        model,
        lambda outputs, targets: loss(outputs - targets).sum(1).mean(),
        torch.optim.SGD(model.parameters(), rate),
        public_data=TensorDataset(torch.zeros_like(cloud), cloud),
        steps=STEPS,
        clip=clip,
        sampling=npl.AnyBatches(batch_size=BATCH),
    )


@pytest.mark.parametrize("objective", ["tracking", "loss"])
def test_on_a_quadratic_the_measurement_is_the_closed_form(simulate, objective):
    rate = 0.02
    with simulate(location(torch.square, rate), objective) as model:
        check = check_propagation(model, UNIT, Paths(0, 16, 2))
    by_step = SIZE * (rate * CLIP * 0.05 / BATCH) ** 2 * (1 - 2 * rate) ** (2 * np.arange(STEPS)[::-1])
    assert [(window.start, window.stop) for window in check.windows] == [
        (0, 10),
        (10, 20),
        (20, 30),
        (30, 40),
    ]
    for window, truth in zip(check.windows, by_step.reshape(4, -1).sum(1), strict=True):
        assert window.measured == pytest.approx(truth, rel=0.15)
        assert window.predicted == pytest.approx(truth, rel=0.15)
        assert 0.7 * truth < window.low < window.measured < window.high < 1.3 * truth
    assert check.holds


def test_a_kink_that_the_derivative_cannot_see_fails_the_check(simulate):
    with simulate(location(torch.abs, 0.2), "tracking") as model:
        check = check_propagation(model, UNIT, Paths(0, 8))
    first, last = check.windows[0], check.windows[-1]
    assert first.predicted == pytest.approx(last.predicted)
    assert first.high < last.low / 10
    assert not check.holds
    assert "fails" in check.verdict


def test_where_the_check_fails_auto_simulates_and_beats_the_linearized_plan(simulate):
    recipe, budget = location(torch.abs, 0.2, clip=6.0), npl.Budget(rho=20)
    auto, linearized = (npl.design(recipe, budget, method, "tracking") for method in ("auto", "linearized"))
    assert auto.notes.method == "simulated"
    assert "linear model fails" in auto.notes.verdict
    with simulate(recipe, "tracking") as model:
        errors = model.errors(
            [Candidate(Noise(plan.noise_multipliers)) for plan in (auto, linearized)], Paths(77, 16)
        )
    assert errors[0].mean() < 0.6 * errors[1].mean()


def test_where_the_check_holds_auto_uses_the_derivative():
    plan = npl.design(location(torch.square, 0.05), npl.Budget(rho=1e4), objective="tracking")
    assert plan.notes.method == "linearized"


def test_a_model_that_returns_its_own_loss_is_unconfirmed_and_still_gets_a_schedule(make_recipe):
    model = nn.Sequential(nn.Linear(5, 1), nn.Softplus()).double()
    plan = npl.design(make_recipe(model, loss=lambda outputs, targets: outputs.mean()), npl.Budget(rho=1))
    assert "simulated schedule" in plan.notes.verdict
    assert "unconfirmed" in plan.notes.verdict


class Scripted:
    steps = 3

    def __init__(self, measured):
        self.measured = np.array(measured, float)

    def injected(self, noise, paths, windows):
        return np.stack([self.measured] * 2)


@pytest.mark.parametrize(
    ("gains", "measured", "holds", "words"),
    [
        (
            [1, 2, 4],
            [2, 4, 8],
            True,
            "2 times the predicted error, and timing fitted to the prediction leaves 0.0%",
        ),
        ([1, 2, 4], [4, 8, 16], False, "4 times"),
        ([2, 2, 2], [1, 1, 4], False, "12.5% more"),  # 3 * 6 / (1 + 1 + 2)**2
        ([1e-30, 1, 1], [1e-6, 1, 1], True, "0.0%"),
        ([np.inf] * 3, [1, 1, 1], False, "derivative overflows"),
        ([1, 1, 1], [1, np.inf, 1], False, "diverge"),
        ([1, 1, 1], [0, 0, 0], False, "unconfirmed"),
        ([0, 0, 0], [0, 0, 0], True, "no error"),
    ],
)
def test_the_verdict(gains, measured, holds, words):
    check = check_propagation(Scripted(measured), Noise(np.ones(3)), Paths(0, 2), np.array(gains, float))
    assert check.holds == holds
    assert words in check.verdict


def test_an_exact_model_has_nothing_to_check():
    exact = problem_of(npl.Linear([0, 1])).unsimulated
    assert check_propagation(exact, Noise(np.ones(2)), Paths(0, 2)) is None
