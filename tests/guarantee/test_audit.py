"""An empirical lower bound on epsilon, from gradient canaries sent through the real sampler and optimizer.

Every record is a canary with a weight of its own, and weights get independent noise, so one run holds as many
trials as records. The attacker reads the weights after each step and guesses, for each record, which of two
neighbouring datasets it came from. (epsilon, delta)-DP implies hits <= exp(epsilon) * false alarms + delta.
"""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import TensorDataset

from noiseplan.integrations.opacus import make_private
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.calibration import calibrate
from noiseplan.privacy.geometry import Geometry, ShapedLayer
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import AnyBatches, FixedOrder, Poisson
from noiseplan.privacy.strategy import Strategy
from noiseplan.training.batches.sampler import Sampler
from noiseplan.training.noise.randomness import Randomness
from noiseplan.training.noise.stream import NoiseStream

from ..support.geometries import whole_releases
from ..support.loops import Composed, flat
from ..support.plans import NOTES

RECORDS, STEPS, EPOCH = 120_000, 9, 3
BUDGET = Budget(epsilon=2, delta=1e-2)  # a large delta puts the worst event within the trials' reach
RISK = 0.001  # of each confidence limit

CASES = {
    "any": (AnyBatches(batch_size=RECORDS), 1),
    "fixed": (FixedOrder(batch_size=RECORDS // EPOCH, records=RECORDS), 1),
    "poisson": (Poisson(batch_size=RECORDS // 5, records=RECORDS), 1),
    "fixed-correlated": (FixedOrder(batch_size=RECORDS // EPOCH, records=RECORDS), EPOCH),
    "poisson-correlated": (Poisson(batch_size=RECORDS // 5, records=RECORDS), EPOCH),
}


def plan_for(name):
    sampling, bands = CASES[name]
    return Plan(
        calibrate(np.linspace(1, 1.5, STEPS), sampling, BUDGET, bands=bands),
        sampling=sampling,
        budget=BUDGET,
        clip=0.5,
        notes=NOTES,
        correlation=Strategy.toeplitz([1, 0.8, 0.6][:bands], STEPS),
    )


def train(plan, present):
    """Returns the releases and the batches, both steps by records, and the records' groups."""
    # Far past the clip. The neighbour holds the opposite gradient under replace-one, and otherwise none.
    absent = -100.0 if plan.sampling.adjacency == "replace-one" else 0.0
    dataset = TensorDataset(torch.arange(RECORDS), torch.where(torch.tensor(present), 100.0, absent))
    model = nn.Embedding.from_pretrained(torch.zeros(RECORDS, 1), freeze=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=plan.sampling.batch_size)
    model, optimizer, loader = make_private(
        plan, model, optimizer, dataset, clipping="ghost", insecure_seed=0
    )
    groups = optimizer.state_dict()["noiseplan"]["assignment"].numpy()
    weights, batches = [flat(model)], np.zeros((STEPS, RECORDS))
    for step, (numbers, gradients) in enumerate(loader):
        optimizer.zero_grad()
        (model(numbers)[:, 0] * gradients).mean().backward()
        optimizer.step()
        weights.append(flat(model))
        batches[step, numbers] = 1
    return -np.diff(weights, axis=0), batches, groups


def scores(plan, releases, batches, groups):
    """Likelihood ratios. The attacker knows all that the certificate allows: all but Poisson's coins."""
    shifts = plan.strategy().toarray() / plan.noise_multipliers  # column t: what a use at step t adds
    white = shifts @ releases / plan.clip
    if not isinstance(plan.sampling, Poisson):
        means = shifts @ batches
        return (means * white).sum(0) - (means**2).sum(0) / 2
    rate = plan.bands * plan.sampling.rate
    if_used = shifts.T @ white - (shifts**2).sum(0)[:, None] / 2
    visited = np.arange(STEPS)[:, None] % plan.bands == (groups if plan.bands > 1 else 0)
    return (np.logaddexp(np.log1p(-rate), np.log(rate) + if_used) * visited).sum(0)


def bounds_at(thresholds, score, present):
    """Epsilon from Clopper-Pearson limits on the rates of hits and of false alarms."""
    inside, outside = np.sort(score[present]), np.sort(score[~present])
    hits, alarms = (len(side) - np.searchsorted(side, thresholds) for side in (inside, outside))
    least_hits = stats.beta.ppf(RISK, hits, len(inside) - hits + 1)
    most_alarms = stats.beta.ppf(1 - RISK, alarms + 1, len(outside) - alarms)
    return np.log(np.fmax((least_hits - BUDGET.delta) / most_alarms, 1))


def audit(plan):
    present = np.random.default_rng(0).random(RECORDS) < 0.5
    return lower_bound(scores(plan, *train(plan, present)), present)


def lower_bound(score, present):
    # The threshold is chosen on some trials and judged on the others.
    choosing = np.arange(len(score)) < len(score) // 4
    thresholds = np.quantile(score[choosing], 1 - np.geomspace(0.004, 0.5, 30))
    best = thresholds[bounds_at(thresholds, score[choosing], present[choosing]).argmax()]
    return bounds_at(best, score[~choosing], present[~choosing])


@pytest.mark.parametrize("name", CASES)
def test_the_audit_comes_near_the_certificate_and_stays_under_it(name):
    plan = plan_for(name)
    assert 0.7 * plan.epsilon < audit(plan) <= plan.epsilon


@pytest.mark.parametrize("name", CASES)
def test_the_audit_catches_reduced_noise(name, monkeypatch):
    normal = Randomness.normal
    monkeypatch.setattr(Randomness, "normal", lambda *args: 0.7 * normal(*args))
    plan = plan_for(name)
    assert audit(plan) > plan.epsilon


@pytest.mark.parametrize(("name", "is_caught"), [("fixed-correlated", True), ("fixed", False)])
def test_the_audit_catches_uses_that_are_not_separated(name, is_caught, monkeypatch):
    # Each record is used as often as before, but in consecutive steps. Only correlated noise minds.
    batch = Sampler.batch
    monkeypatch.setattr(Sampler, "batch", lambda sampler, step: batch(sampler, step // (STEPS // EPOCH)))
    plan = plan_for(name)
    assert (audit(plan) > plan.epsilon) == is_caught


CANARIES, WIDTH, SHARE = 40_000, 128, 0.6


def audit_with_moments(bands):
    """Each canary also has a random input to a shaped layer, and so a moment nearly orthogonal to the rest.

    The attacker knows the other records, so it takes their moments out of the release.
    """
    sampling, steps = FixedOrder(batch_size=CANARIES // 2, records=CANARIES), 4
    layer = ShapedLayer(place=0, name="shaped", width=WIDTH, probes=WIDTH)
    plan = Plan(
        calibrate(np.linspace(1, 1.5, steps), sampling, BUDGET, bands=bands),
        sampling=sampling,
        budget=BUDGET,
        clip=0.5,
        notes=NOTES,
        correlation=Strategy.toeplitz([1, 0.8][:bands], steps),
        geometry=Geometry(layers=[layer], shares=[SHARE] * steps, refreshes=[], damping=1, decay=1),
    )
    torch.manual_seed(0)
    present, inputs = torch.rand(CANARIES) < 0.5, nn.functional.normalize(torch.randn(CANARIES, WIDTH))
    model = Composed(
        lambda m, numbers, x: 100 * m.own(numbers) + m.shaped(x),
        own=nn.Embedding(CANARIES, 1),
        shaped=nn.Linear(WIDTH, 1, bias=False),
    )
    dataset, optimizer = (
        TensorDataset(torch.arange(CANARIES), inputs, present),
        torch.optim.SGD(model.parameters()),
    )
    model, optimizer, loader = make_private(
        plan, model, optimizer, dataset, clipping="ghost", insecure_seed=0
    )
    batches, score = np.zeros((steps, CANARIES)), np.zeros(CANARIES)
    with whole_releases(plan) as seen:
        for step, (numbers, x, here) in enumerate(loader):
            (model(numbers, x)[:, 0] * here).mean().backward()
            optimizer.step()
            batches[step, numbers] = 1
            moments = torch.tensor(seen[step][1]).view(WIDTH, WIDTH).float() / plan.clip
            rest = moments - SHARE**0.5 * x[here].T @ x[here]
            rest -= rest.trace() / WIDTH * torch.eye(WIDTH)  # all canaries share this direction
            along = (x @ rest * x).sum(1) + SHARE**0.5 * here
            score[numbers] += (SHARE**0.5 * along - SHARE / 2).numpy() / plan.noise_multipliers[step] ** 2
    gradients = np.array([gradient[:CANARIES] for gradient, _ in seen])
    score += (1 - SHARE) * scores(plan, gradients / (1 - SHARE) ** 0.5, batches, None)
    return lower_bound(score, present.numpy()) / plan.epsilon


@pytest.mark.parametrize("bands", [1, 2])
def test_the_audit_of_gradients_and_moments_together_stays_under_the_certificate(bands):
    assert 0.55 < audit_with_moments(bands) <= 1  # Over eight seeds it runs from 0.61 to 0.78.


def test_the_audit_catches_reduced_noise_in_the_moments_alone(monkeypatch):
    independent = NoiseStream.independent
    monkeypatch.setattr(NoiseStream, "independent", lambda *args: 0.4 * independent(*args))
    assert audit_with_moments(2) > 1
