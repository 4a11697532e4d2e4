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

from noiseplan.integrations._randomness import Randomness
from noiseplan.integrations._sampler import Sampler
from noiseplan.integrations.opacus import make_private
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.calibration import calibrate
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import AnyBatches, FixedOrder, Poisson
from noiseplan.privacy.strategy import Strategy

from .plans import NOTES
from .support import flat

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
    weights, batches = [flat(model)], np.zeros((STEPS, RECORDS))
    for step, (numbers, gradients) in enumerate(loader):
        optimizer.zero_grad()
        (model(numbers)[:, 0] * gradients).mean().backward()
        optimizer.step()
        weights.append(flat(model))
        batches[step, numbers] = 1
    return -np.diff(weights, axis=0), batches, optimizer.state_dict()["noiseplan"]["assignment"].numpy()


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
    score = scores(plan, *train(plan, present))
    # The threshold is chosen on some trials and judged on the others.
    choosing = np.arange(RECORDS) < RECORDS // 4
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
