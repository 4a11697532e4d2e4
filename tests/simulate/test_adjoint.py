import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.utils.data import TensorDataset

import noiseplan as npl
from noiseplan.allocate.response import Noise, Paths
from noiseplan.simulate.adjoint import Run
from noiseplan.simulate.resources import Resources

OPTIMIZERS = {
    "sgd": lambda model: optim.SGD(model.parameters(), 0.2, momentum=0.7, nesterov=True, weight_decay=0.1),
    "adam": lambda model: optim.AdamW(
        [{"params": model[0].parameters()}, {"params": model[-1].parameters()}], 0.05
    ),
    "rmsprop": lambda model: optim.RMSprop(model.parameters(), 0.02, momentum=0.5, centered=True),
}
MULTIPLIERS = np.linspace(1, 2, 12)


def with_dropout():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Dropout(0.3), nn.Linear(4, 3)).double()


def check_slopes(simulation):
    direction, paths = np.random.default_rng(0).normal(size=12), Paths(0, 2)
    _, slopes = simulation.slopes(Noise(MULTIPLIERS), paths)
    up, down = (
        simulation.slopes(Noise(MULTIPLIERS * np.exp(h * direction)), paths)[0] for h in (1e-6, -1e-6)
    )
    assert slopes @ direction == pytest.approx((up - down) / 2e-6, rel=1e-5)


@pytest.mark.parametrize("objective", ["loss", "tracking"])
@pytest.mark.parametrize(
    ("name", "smooth"), [("sgd", False), ("sgd", True), ("adam", False), ("rmsprop", True)]
)
def test_slopes_match_finite_differences(name, smooth, objective, make_recipe, simulate):
    with simulate(make_recipe(with_dropout(), OPTIMIZERS[name], smooth_clip=smooth), objective) as simulation:
        check_slopes(simulation)


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_batch_in_pieces_has_the_right_slopes_under_dropout(is_traced, make_recipe, simulate, monkeypatch):
    if is_traced:
        monkeypatch.setattr("noiseplan.simulate.training.preparing.FEWEST_TRACED_STEPS", 0)
    with simulate(make_recipe(with_dropout())) as simulation:
        assert simulation.resources.maps_paths == is_traced
        simulation.training = replace(simulation.training, piece_size=6)
        check_slopes(simulation)


@pytest.mark.parametrize("piece_size", [6, 16])
def test_a_gradient_that_never_changes_has_the_right_slopes(piece_size, make_recipe, simulate):
    recipe = make_recipe(nn.Linear(5, 3).double(), OPTIMIZERS["sgd"], loss=nn.NLLLoss())
    with simulate(recipe, "tracking") as simulation:
        simulation.training = replace(simulation.training, piece_size=piece_size)
        check_slopes(simulation)


def test_a_tight_memory_limit_changes_no_result(make_recipe, simulate):
    recipe, results = make_recipe(sampling=npl.AnyBatches(batch_size=80)), []
    for memory in (2**31, 60_000):
        with simulate(recipe, memory=memory) as simulation:
            results.append(simulation.slopes(Noise(MULTIPLIERS), Paths(0, 4))[1])
    limits = simulation.resources
    assert (limits.piece_size < 80, limits.paths_at_once(True, 1), limits.tape_steps(1)) == (True, 1, 1)
    assert results[1] == pytest.approx(results[0], rel=1e-9)


def test_gains_and_their_factors_match_the_exact_linear_model(make_recipe, simulate):
    """Least squares that is never clipped, on whole batches, is linear."""
    torch.manual_seed(0)
    features = torch.randn(40, 3).double() * torch.tensor([2, 1, 0.3])
    recipe = make_recipe(
        nn.Linear(3, 1, bias=False).double(),
        lambda model: optim.SGD(model.parameters(), 0.1),
        loss=nn.MSELoss(),
        public_data=TensorDataset(features, features[:, :1]),
        sampling=npl.AnyBatches(batch_size=100),
        clip=1e3,
        steps=5,
    )
    for objective in ("tracking", "loss"):
        with simulate(recipe, objective) as simulation:
            measured = simulation.propagation(Noise(np.full(5, 1e-3)), Paths(0, 600), width=3)
        seen, held = (part[0].numpy() for part in (simulation.data.training, simulation.data.objective))
        transition = np.eye(3) - 0.1 * 2 * seen.T @ seen / len(seen)
        weight = held.T @ held / len(held) if objective == "loss" else np.eye(3)
        powers = [np.linalg.matrix_power(transition, 4 - step) for step in range(5)]
        exact = np.array([[np.trace(a.T @ weight @ b) for a in powers] for b in powers])
        assert measured.sensitivities.mean(0) == pytest.approx(exact.diagonal(), rel=0.15)
        assert np.einsum("psk,ptk->st", measured.factors, measured.factors) / 600 == pytest.approx(
            exact, rel=0.15
        )


def test_sketched_factors_keep_the_gains(make_recipe, simulate):
    with simulate(
        make_recipe(nn.Sequential(nn.Linear(5, 200), nn.Linear(200, 3)).double()), "tracking"
    ) as simulation:
        measured = simulation.propagation(Noise(MULTIPLIERS), Paths(0, 2), width=500)
    assert measured.factors.shape == (2, 12, 500)
    assert (measured.factors**2).sum(2) == pytest.approx(measured.sensitivities, rel=0.25)


class Shrinking:
    """x' = 0.99 x + release, counting the states that are alive."""

    def __init__(self, steps):
        self.steps, self.alive, self.most_alive, self.updates = steps, weakref.WeakSet(), 0, 0

    def start(self, paths):
        return {"x": torch.ones(paths, 1).double()}

    def query(self, state, step):
        return -0.01 * state["x"]

    def update(self, state, release, step):
        after = state["x"] + release
        self.alive.add(after)
        self.most_alive, self.updates = max(self.most_alive, len(self.alive)), self.updates + 1
        return {"x": after}

    def parameters(self, state):
        return state["x"]


@pytest.mark.parametrize(("tape_steps", "passes", "states"), [(1, 3, 46), (21, 2, 46), (400, 1, 400)])
def test_replay_keeps_about_two_roots_of_the_states(tape_steps, passes, states):
    gc.collect()
    dynamics = Shrinking(400)
    steps, pulled = zip(*Run(dynamics, 1, lambda step: 0).pull_back(torch.ones_like, tape_steps), strict=True)
    assert steps == tuple(range(399, -1, -1))
    assert torch.cat(pulled).ravel().tolist() == pytest.approx(0.99 ** np.arange(400))
    assert dynamics.most_alive <= states
    assert dynamics.updates <= passes * 400


def test_a_limit_that_one_path_cannot_meet_is_refused():
    with pytest.raises(npl.NoiseplanError, match="memory limit"):
        Resources(10**8, 2000, 32, 10**4, 4 * 10**6, 8 * 10**6, True)
