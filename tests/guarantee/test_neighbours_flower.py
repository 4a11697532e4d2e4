"""The contract of a federation: under one seed, one client moves a release by one clip, or two if replaced.

A client's update here does not depend on the model, so that each round's releases can be compared.
"""

import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from noiseplan.integrations.flower._cohort import Cohort
from noiseplan.privacy.sampling import AnyBatches, FixedOrder, Poisson

from ..support.federation import (
    CLIP,
    TIMEOUT,
    Federation,
    as_server_app,  # noqa: F401
    client_plan,
    index_of,
    is_training,
    names,
    releases,
    strategy_of,
    use_flowers_exchange,
    vector_model,
)

CLIENTS, ROUNDS, SIZE = 10, 3, 4
VICTIM, LATE, FAILING, GARBLED = names(4)
PLANS = {
    "poisson": (Poisson(batch_size=8, records=CLIENTS), 1),
    "poisson in bands": (Poisson(batch_size=5, records=CLIENTS), 2),
    "fixed order": (FixedOrder(batch_size=5, records=CLIENTS), 2),
    "any batches": (AnyBatches(batch_size=8), 1),
}
CONDUCTS = ["punctual", "late", "slow upload", "slow name", "broken upload", "failing", "not finite"]


def federation(conduct, direction):
    """The others' updates are long and alike, so that losing any two of them breaks the bound."""

    def train(name, weights, number):
        update = 100 + np.random.default_rng([index_of(name), number]).normal(size=SIZE)
        if name == FAILING or (name, conduct) == (VICTIM, "failing"):
            raise RuntimeError
        if name == GARBLED or (name, conduct) == (VICTIM, "not finite"):
            update[0] = np.nan
        return {"w": weights["w"] + update * (direction if name == VICTIM else 1)}

    def transfer(name, message):
        if name == VICTIM and conduct == ("slow upload" if is_training(message) else "slow name"):
            time.sleep(2 * TIMEOUT)
        if name == VICTIM and conduct == "broken upload" and is_training(message):
            raise ValueError

    grid = Federation(names(CLIENTS), train)
    grid.transfer = transfer
    grid.delays = dict.fromkeys(names(CLIENTS), TIMEOUT / 2) | {LATE: 60, VICTIM: 60 * (conduct == "late")}
    return grid


def distances(case, conduct, **options):
    """Between each round's releases in clips, and the most that is certified for that round."""
    sampling, bands = PLANS[case]
    plan = client_plan(sampling, ROUNDS, bands, **options)
    one, other = federation(conduct, -1), federation("punctual", 1 if isinstance(sampling, AnyBatches) else 0)
    if isinstance(sampling, Poisson):
        other.leave(VICTIM)
    first, second = (
        releases(strategy_of(plan, vector_model(SIZE), clients=names(CLIENTS), insecure_seed=0), grid, plan)
        for grid in (one, other)
    )
    invited = [m for m in one.sent if is_training(m) and m.metadata.dst_node_id == one.node_of(VICTIM)]
    sampled = np.isin(np.arange(1, ROUNDS + 1), [int(message.metadata.group_id) for message in invited])
    assert sampled.any()
    certified = sampled * (2 if sampling.adjacency == "replace-one" else 1)
    return np.linalg.norm(first - second, axis=1) / CLIP, certified


@pytest.mark.parametrize("conduct", CONDUCTS)
@pytest.mark.parametrize("case", PLANS)
def test_one_client_moves_only_its_own_rounds_and_by_no_more_than_is_certified(case, conduct):
    found, certified = distances(case, conduct)
    assert np.all(found <= certified + 1e-9)
    if conduct == "punctual":
        np.testing.assert_allclose(found, certified, atol=1e-9)


def test_a_smooth_clip_keeps_the_bound():
    found, certified = distances("any batches", "punctual", smooth_clip=True)
    assert np.all(found <= certified + 1e-9)
    np.testing.assert_allclose(found, certified, atol=1e-3)


@pytest.mark.parametrize("case", PLANS)
def test_the_bound_breaks_when_replies_are_pulled_together(case, monkeypatch):
    use_flowers_exchange(monkeypatch)
    # On a real clock, a busy machine can be so late for the first pull that every reply is in it.
    passed = []
    clock = SimpleNamespace(time=lambda: sum(passed), monotonic=lambda: sum(passed), sleep=passed.append)
    monkeypatch.setattr(f"{__name__}.time", clock)
    monkeypatch.setattr(f"{Federation.__module__}.time", clock)
    hurried = SimpleNamespace(time=clock.time, sleep=lambda seconds: clock.sleep(seconds / 1000))
    monkeypatch.setattr("flwr.superlink.grid.http_grid.time", hurried)
    found, certified = distances(case, "slow upload")
    assert np.any(found > certified + 0.5)


def test_the_bound_breaks_without_clipping(monkeypatch):
    def raw_sum(cohort, aggregator, step, replies):
        updates = [cohort._delta(reply) for reply in replies if reply.has_content()]
        return torch.from_numpy(sum(map(np.nan_to_num, updates), np.zeros(SIZE)))

    monkeypatch.setattr(Cohort, "clipped_sum", raw_sum)
    found, certified = distances("fixed order", "punctual")
    assert np.any(found > certified + 0.5)


DRAWS = {
    "random": lambda count: np.array([random.random() for _ in range(count)]),
    "numpy": lambda count: np.random.rand(count),  # noqa: NPY002
    "torch": lambda count: torch.rand(count).numpy(),
}


def drawing_clients(generator, extra, seed=0):
    """The releases, in clips, of clients that share a seeded process. One has `extra` records to draw for."""

    def train(name, weights, number):
        drawn = DRAWS[generator](50 + extra * (name == VICTIM))[:50]
        return {"w": weights["w"] + (drawn - 0.5) * (name != VICTIM)}

    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    torch.manual_seed(0)
    plan = client_plan(FixedOrder(batch_size=CLIENTS, records=CLIENTS), ROUNDS)
    noisy, noise = (
        releases(strategy_of(plan, vector_model(50), insecure_seed=seed), grid, plan, timeout=60)
        for grid in (Federation(names(CLIENTS), train), Federation([]))
    )
    return (noisy - noise) / CLIP


@pytest.mark.parametrize("generator", DRAWS)
def test_how_much_one_client_draws_shifts_nobody_elses_draws(generator):
    sums = drawing_clients(generator, 0)
    np.testing.assert_allclose(drawing_clients(generator, 1), sums, atol=1e-9)
    # Nine unit updates add up to about 3 if they are independent, and to 9 if they are all alike.
    assert np.linalg.norm(sums, axis=1) == pytest.approx(3, abs=1.5)
    assert np.linalg.norm(sums[0] - sums[1]) > 1
    assert np.linalg.norm(drawing_clients(generator, 0, seed=1) - sums) > 1


def test_the_bound_breaks_when_clients_share_their_generators(monkeypatch):
    monkeypatch.setattr("noiseplan.integrations.flower._client._seed_generators", lambda seed: None)
    assert np.linalg.norm(drawing_clients("torch", 1) - drawing_clients("torch", 0), axis=1).max() > 2
