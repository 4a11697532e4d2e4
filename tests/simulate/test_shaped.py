"""A simulated run in a geometry against the same run under make_private."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import noiseplan as npl
from noiseplan.allocate.response import Candidate, Noise, Paths, Settings
from noiseplan.integrations.opacus import make_private
from noiseplan.privacy.geometry import Direction, Geometry, ShapedLayer
from noiseplan.privacy.strategy import Strategy
from noiseplan.simulate.randomness import Path
from noiseplan.simulate.training.dynamics import Training

STEPS, SAMPLING = 6, npl.FixedOrder(batch_size=16, records=16)


def convolution():
    torch.manual_seed(0)
    layers = nn.Unflatten(1, (1, 5)), nn.Conv1d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(6, 3, bias=False)
    return nn.Sequential(*layers).double()


def geometry(probes, known=()):
    layers = (
        ShapedLayer(place=0, name="1", width=4, probes=probes, known=known),
        ShapedLayer(place=1, name="4", width=6, probes=6),
    )
    return Geometry(layers=layers, shares=(0.5, 0.3, 0.3), refreshes=(1, 3), damping=0.3, decay=0.8)


@pytest.fixture
def one_batch(monkeypatch):
    batch = Training.batch
    monkeypatch.setattr(Training, "batch", lambda self, step: batch(replace(self, draw=0), 0))


def trained(recipe, plan, records, seed=0):
    model, optimizer = deepcopy((recipe.model, recipe.optimizer))
    model, optimizer, loader = make_private(plan, model, optimizer, records, insecure_seed=seed)
    for inputs, targets in loader:
        optimizer.zero_grad()
        recipe.loss(model(inputs), targets).backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def simulated(recipe, plan, simulate, paths):
    candidate = Candidate(Noise(plan.noise_multipliers), settings=Settings(geometry=plan.geometry))
    with simulate(recipe) as simulation:
        ends = simulation._ends([candidate], [Path(0, number) for number in range(paths)])[0]
        return ends, TensorDataset(*simulation.training.batch(0))


KNOWN = (Direction(strength=0.7, vector=(0.5, 0.5, 0.5, 0.5)),)


@pytest.mark.usefixtures("one_batch")
@pytest.mark.parametrize(
    "shape", [geometry(4), geometry(2), geometry(0, KNOWN)], ids=["whole", "sketched", "known"]
)
@pytest.mark.parametrize("is_traced", [False, True])
def test_with_next_to_no_noise_it_ends_where_training_does(
    shape, is_traced, make_recipe, simulate, monkeypatch
):
    if is_traced:
        monkeypatch.setattr("noiseplan.simulate.training.preparing.FEWEST_TRACED_STEPS", 0)
    recipe = make_recipe(convolution(), steps=STEPS, sampling=SAMPLING)
    plain = npl.design(recipe, npl.Budget(rho=1e8), "uniform")
    plan = replace(plain, geometry=shape)
    ends, records = simulated(recipe, plan, simulate, 2)
    expected = trained(recipe, plan, records)
    assert (expected - trained(recipe, plain, records)).norm() > 0.03
    torch.testing.assert_close(ends, expected.expand(2, -1), rtol=0, atol=2e-4)


@pytest.mark.usefixtures("one_batch")
def test_noise_spreads_its_ends_as_far_as_those_of_training(make_recipe, simulate):
    recipe = make_recipe(convolution(), steps=STEPS, sampling=SAMPLING)
    plan = replace(npl.design(recipe, npl.Budget(rho=3), "uniform"), geometry=geometry(4))
    ends, records = simulated(recipe, plan, simulate, 200)
    real = torch.stack([trained(recipe, plan, records, seed) for seed in range(60)])
    assert float(ends.var(0).sum() / real.var(0).sum()) == pytest.approx(1, abs=0.15)


def test_a_candidate_scores_the_same_in_any_company(make_recipe, simulate):
    noise = Noise(np.ones(STEPS), Strategy.toeplitz(np.array([1, 0.5]), STEPS))
    candidates = [Candidate(noise), *(Candidate(noise).in_geometry(geometry(probes)) for probes in (4, 2))]
    with simulate(make_recipe(convolution(), steps=STEPS)) as simulation:
        together = simulation.errors(candidates, Paths(1, 2))
        alone = np.concatenate([simulation.errors([each], Paths(1, 2)) for each in candidates])
    np.testing.assert_allclose(together, alone, rtol=1e-9)
    assert len(set(together.reshape(3, -1).mean(1).round(6))) == 3
