"""Rounds that learn a geometry, a clip and their inputs' size, within each client's one clip."""

import shutil
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

import noiseplan as npl
from noiseplan.integrations.flower._client import input_sizes
from noiseplan.privacy.geometry import Direction, Geometry, ShapedLayer
from noiseplan.training.rounds.aggregator import Aggregator
from noiseplan.training.rounds.moving_clip import MovingClip

from ..support.federation import (
    CLIP,
    AppGrid,
    app_of,
    as_server_app,  # noqa: F401
    client_plan,
    partitions,
    strategy_of,
)
from ..support.plans import TOLERATED, covariance_error

SAMPLES = Path(__file__).parents[1] / "integrations" / "samples"
CLIENTS, ROUNDS, RATE = 6, 5, 0.3
EVERYONE = npl.FixedOrder(batch_size=CLIENTS, records=CLIENTS)
GEOMETRY = Geometry(
    layers=[
        ShapedLayer(place=0, name="0", width=5, probes=5),
        ShapedLayer(place=1, name="2", width=4, probes=2),
    ],
    shares=[0.4] * 3,
    refreshes=[1, 2, 3],
    damping=1,
    decay=0.9,
)
KINDS = {
    "geometry": {"geometry": GEOMETRY},
    "moving clip": {"clip_quantile": 0.2},
    "both, advised": {"geometry": GEOMETRY, "clip_quantile": 0.2, "learning_rate": RATE},
}


def quiet_plan(sampling=EVERYONE, rounds=ROUNDS, bands=1, sigma=0.1, **options):
    return client_plan(sampling, rounds, bands, sigma=sigma, budget=npl.Budget(rho=1e13), **options)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2)).double()


def local_steps(state, partition, scale=1.0, rate=0.1):
    (model := network()).load_state_dict(state)
    inputs = 3 + torch.randn(8, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(partition))
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for _ in range(2):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(scale * inputs), (inputs[:, 0] > 3).long()).backward()
        optimizer.step()
    return model.state_dict()


def server(plan, model=None, kind=torch.optim.SGD, **options):
    model = model or network()
    clients = range(getattr(plan.sampling, "records", CLIENTS))
    return strategy_of(
        plan, model, kind(model.parameters(), RATE), clients=clients, insecure_seed=0, **options
    )


def honest(count=CLIENTS, **settings):
    return AppGrid(
        app_of(lambda state, partition: local_steps(state, partition, **settings)), partitions(count)
    )


def released(plan, path):
    """All that the last round released, in clips."""
    saved = torch.load(path)
    return torch.cat([saved["gradient"], saved["measured"]]) * plan.sampling.batch_size / plan.clip


def rank_one(state, size):
    """The update with the longest moments."""
    return {key: value + size for key, value in state.items()}


HOSTILE = {
    "huge": (lambda state: rank_one(state, 1e9), 1e30),
    "opposite": (lambda state: rank_one(state, -1e9), 2.0**-5),
    "tiny": (lambda state: rank_one(state, 1e-9), -1.0),
    "on a power of 2": (lambda state: rank_one(state, 23**-0.5), 1.0),
    "overflowing": (lambda state: rank_one(state, 1e200), float("inf")),
    "unchanged": (lambda state: state, float("nan")),
    "one layer": (lambda state: state | {"2.bias": state["2.bias"] + 1e5}, "text"),
}


def release_with(conduct, plan, number, path):
    """Client 0 is honest before this round, so that neighbours share their history. None is absent."""
    path.unlink(missing_ok=True)
    strategy = server(plan, checkpoint=path)
    strategy.start(honest(), num_rounds=number - 1, timeout=60)

    def train(state, partition):
        return HOSTILE[conduct][0](state) if partition == 0 else local_steps(state, partition)

    def claim(replies):
        for reply in replies:
            if reply.has_content() and reply.content["noiseplan"]["client-name"] == "0":
                reply.content["noiseplan"]["input-size"] = HOSTILE[conduct][1]
        return replies

    grid = AppGrid(app_of(train), partitions(CLIENTS))
    grid.tamper = claim
    if conduct is None:
        grid.leave(str(partitions(CLIENTS)[0]))
    strategy.start(grid, num_rounds=number, timeout=60)
    return released(plan, path)


def distances(kind, number, path):
    plan = quiet_plan(**KINDS[kind])
    absent = release_with(None, plan, number, path)
    return {
        conduct: float((release_with(conduct, plan, number, path) - absent).norm()) for conduct in HOSTILE
    }


@pytest.mark.parametrize("number", [1, 2, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_whatever_a_client_sends_it_moves_all_that_is_released_by_at_most_one_clip(kind, number, tmp_path):
    found = distances(kind, number, tmp_path / "run.pt")
    assert all(distance <= 1 + 1e-9 for distance in found.values())
    assert max(found.values()) > 0.85


@pytest.mark.parametrize(
    ("kind", "owner", "name", "broken"),
    [
        ("geometry", Geometry, "gradient_scale", lambda own, step: 1.0),
        (
            "moving clip",
            MovingClip,
            "answers",
            lambda own, step, norms, sizes: norms.new_ones(own.entries(step)),
        ),
    ],
)
def test_the_bound_breaks_when_a_measurement_is_not_paid_for(
    kind, owner, name, broken, tmp_path, monkeypatch
):
    monkeypatch.setattr(owner, name, broken)
    assert max(distances(kind, 1, tmp_path / "run.pt").values()) > 1.05


@pytest.mark.parametrize("seed", range(20))
def test_no_drawn_update_adds_more_than_the_clip_after_any_drawn_history(seed):
    stream, model = np.random.default_rng(seed), network()
    plan = quiet_plan(**KINDS["both, advised"], smooth_clip=seed % 4 == 0)
    aggregator = Aggregator(plan, model, list(model.parameters()), is_advised=seed % 2 == 0)
    for step in range(ROUNDS):
        updates = torch.from_numpy(stream.normal(size=(30, 23)) * 10 ** stream.uniform(-8, 8, (30, 1)))
        updates[:15] *= torch.from_numpy(stream.random((15, 23)) < 0.1)
        sizes = torch.from_numpy(10 ** stream.uniform(-6, 6, 30))
        alone = torch.stack([aggregator.clipped_sum(step, updates[[i]], sizes[[i]]) for i in range(30)])
        assert alone.norm(dim=1).max() <= CLIP * (1 + 1e-12)
        torch.testing.assert_close(aggregator.clipped_sum(step, updates, sizes), alone.sum(0))
        aggregator.gradient(step, *(alone.sum(0) / CLIENTS).tensor_split([23]))


@pytest.mark.filterwarnings("ignore:The noise hides", "ignore:This run carries no signal")
def test_the_sum_gets_the_plans_noise_and_what_is_measured_gets_fresh_noise_of_the_same_size(tmp_path):
    layer = ShapedLayer(place=0, name="", width=100, probes=100)
    geometry = Geometry(layers=[layer], shares=[0.5] * 4, refreshes=[], damping=1, decay=1)
    plan = client_plan(npl.FixedOrder(batch_size=2, records=6), 4, 3, geometry=geometry, clip_quantile=0.2)
    strategy, rounds = server(plan, nn.Linear(99, 100).double(), checkpoint=tmp_path / "run.pt"), []
    for number in range(1, 5):
        strategy.start(AppGrid(None, []), num_rounds=number)
        rounds.append(released(plan, tmp_path / "run.pt").numpy() * CLIP)
    assert covariance_error(plan, [each[:10_000] for each in rounds]) < TOLERATED
    measured = np.array([each[10_000:][-10_000:] for each in rounds]) / CLIP / plan.noise_multipliers[:, None]
    together = np.vstack([measured, rounds[0][:10_000] / rounds[0][:10_000].std()])
    np.testing.assert_allclose(together @ together.T / 10_000, np.eye(5), atol=0.08)
    assert all(each[-1] for each in rounds)


def whitening(moment, damping=1.0):
    """By the manual's formula."""
    values, vectors = np.linalg.eigh(moment)
    matrix = vectors * (values * len(moment) + damping) ** -0.5 @ vectors.T
    return matrix / np.sqrt(np.trace(matrix @ moment @ matrix))


def aggregated(plan, rounds, *, is_advised=False, size=1.0):
    """The gradients of a Linear(3, 2) without noise, from each round's updates as (clients, 2, 4)."""
    model = nn.Linear(3, 2).double()
    aggregator, found = Aggregator(plan, model, list(model.parameters()), is_advised=is_advised), []
    for step, updates in enumerate(map(torch.from_numpy, rounds)):
        flat = torch.cat([updates[..., :3].flatten(1), updates[..., 3]], 1)
        total = aggregator.clipped_sum(step, flat, flat.new_full([len(flat)], size))
        gradient = aggregator.gradient(step, *(total / plan.sampling.batch_size).tensor_split([8])).numpy()
        found.append(np.column_stack([gradient[:6].reshape(2, 3), gradient[6:]]))
    return found, aggregator


def direction_of_mean(updates, matrix, clip):
    whitened = updates @ matrix
    mean = (whitened * np.minimum(1, clip / np.linalg.norm(whitened, axis=(1, 2), keepdims=True))).mean(0)
    return mean @ matrix / np.sqrt(np.square(matrix).sum() / len(matrix))


def test_a_round_is_whitened_by_the_moment_that_the_round_before_released():
    updates = np.random.default_rng(0).normal(size=(2, CLIENTS, 2, 4)) * [0.9, 0.1, 0.2, 0.1]
    layer = ShapedLayer(place=0, name="", width=4, probes=4)
    geometry = Geometry(layers=[layer], shares=[0.3], refreshes=[1], damping=1, decay=1)
    (_, found), _ = aggregated(quiet_plan(sigma=1e-4, geometry=geometry), updates)
    moment = np.mean([each.T @ each / np.square(each).sum() for each in updates[0]], 0)
    np.testing.assert_allclose(found, direction_of_mean(updates[1], whitening(moment), CLIP), atol=1e-5)


def test_known_directions_follow_the_inputs_once_these_are_rescaled():
    stream, size = np.random.default_rng(0), 2.0**-4
    inputs = np.column_stack([size * (1 + stream.normal(size=(50, 3))), np.ones(50)])
    moment = inputs.T @ inputs / np.square(inputs).sum()
    values, vectors = np.linalg.eigh(moment)
    known = [Direction(strength=value, vector=tuple(x)) for value, x in zip(values, vectors.T, strict=True)]
    layer = ShapedLayer(place=0, name="", width=4, probes=0, known=known)
    geometry = Geometry(layers=[layer], shares=[], refreshes=[], damping=1, decay=1)
    updates = stream.normal(size=(2, CLIENTS, 2, 4))
    plan = quiet_plan(sigma=1e-4, geometry=geometry, clip_quantile=0.2)
    first = aggregated(plan, updates[:1], is_advised=True, size=size)[1]
    (_, found), _ = aggregated(plan, updates, is_advised=True, size=size)
    scales = np.array([1 / size] * 3 + [1])
    scaled = scales[:, None] * moment * scales  # The bias no longer dominates, so the damping grows.
    wanted = direction_of_mean(updates[1] * scales / first.clip, whitening(scaled / np.trace(scaled), 4), 1)
    np.testing.assert_allclose(found, CLIP * wanted, atol=1e-5)
    assert list(first.rate_factors.values()) == [pytest.approx(1 / size)]


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
@pytest.mark.parametrize("present", [200, 120, 90])
def test_the_clip_finds_the_quantile_at_any_scale_and_follows_it(scale, present):
    stream, model = np.random.default_rng(0), nn.Linear(1, 1, bias=False)
    plan = quiet_plan(npl.FixedOrder(batch_size=200, records=200), 200, sigma=2.0, clip_quantile=0.2)
    aggregator, ratios = Aggregator(plan, model, [model.weight], is_advised=False), []
    for step in range(plan.steps):
        middle = scale * 0.995**step
        norms = torch.from_numpy(middle * stream.lognormal(0, 0.5, (present, 1)))
        total = aggregator.clipped_sum(step, norms, norms[:, 0])
        total += torch.from_numpy(stream.normal(0, 2.0 * CLIP, len(total)))
        aggregator.gradient(step, *(total / 200).tensor_split([1]))
        ratios.append(aggregator.clip / middle)
    assert 0.5 < ratios[4] < 2
    assert np.mean(ratios[50:]) == pytest.approx(np.exp(0.5 * -0.8416), rel=0.2)


@pytest.mark.parametrize("is_advised", [False, True])
def test_a_gradient_has_the_updates_own_units_except_at_the_advised_rate(is_advised):
    updates, plan = np.random.default_rng(0).normal(size=(3, CLIENTS, 2, 4)), quiet_plan(clip_quantile=0.2)
    plain, small = (aggregated(plan, updates * x, is_advised=is_advised)[0] for x in (1, 2.0**-7))
    np.testing.assert_allclose(np.array(small) * (1 if is_advised else 2**7), plain, rtol=1e-9)
    if not is_advised:  # Updates that are all alike come back as they were, less the measurements' share.
        (found, *_), _ = aggregated(plan, np.tile(updates[:1, :1], (1, CLIENTS, 1, 1)))
        np.testing.assert_allclose(found, updates[0, 0], rtol=0.1)


def test_the_sum_keeps_its_noise_while_the_clip_moves():
    """So correlated noise cancels as it was designed to."""
    plan = quiet_plan(npl.FixedOrder(batch_size=2, records=6), 6, 3, sigma=0.01, clip_quantile=0.2)
    ends, clips = [], []
    for size in (0.01, 1.0):
        model = nn.ParameterDict({"w": nn.Parameter(torch.zeros(9, dtype=torch.float64))})
        grid = AppGrid(
            app_of(lambda state, _, size=size: {"w": state["w"] + size * torch.eye(9)[0]}), partitions(6)
        )
        (strategy := server(replace(plan, learning_rate=RATE), model)).start(grid, timeout=60)
        ends.append(model["w"][1:])
        clips.append(strategy.clip)
    assert clips[1] > 20 * clips[0]
    assert ends[0].any()
    torch.testing.assert_close(*ends)


def test_votes_that_drown_in_noise_are_reported():
    with pytest.warns(UserWarning, match="noise hides the size"):
        (strategy := server(quiet_plan(sigma=50.0, clip_quantile=0.2))).start(honest(), num_rounds=1)
    assert strategy.clip == 0.1


@pytest.mark.parametrize("scale", [0.01, 1.0, 50.0])
def test_the_advised_rate_learns_the_size_of_the_inputs_and_asks_for_it_once(scale, tmp_path):
    plan, grid = (
        quiet_plan(sigma=0.01, **KINDS["both, advised"]),
        honest(scale=scale, rate=0.1 / max(1, scale)),
    )
    server(plan, checkpoint=tmp_path / "run.pt").start(grid, timeout=60)
    assert torch.load(tmp_path / "run.pt")["aggregator"]["input_size"] == pytest.approx(
        scale * 10**0.5, rel=0.1
    )
    assert sum("input-size" in reply.content["noiseplan"] for reply in grid.replies) == CLIENTS


def test_clients_that_report_no_size_of_their_inputs_are_taken_to_have_1():
    grid = AppGrid(app_of(lambda state, _: rank_one(state, 0.1)), partitions(CLIENTS))
    with pytest.warns(UserWarning, match="takes it to be 1"):
        server(quiet_plan(clip_quantile=0.2, learning_rate=RATE)).start(grid, timeout=60)


def test_at_another_rate_no_client_is_asked_about_its_inputs():
    server(quiet_plan(clip_quantile=0.2, learning_rate=2 * RATE)).start(grid := honest(), timeout=60)
    assert not any("input-size" in reply.content["noiseplan"] for reply in grid.replies)


def test_the_advised_rate_is_never_missed_in_silence():
    plan = quiet_plan(clip_quantile=0.2, learning_rate=1.01 * RATE)
    with pytest.warns(UserWarning, match="near the advised"):
        server(plan)
    with pytest.raises(npl.NoiseplanError, match="kind of server optimizer"):
        server(plan, kind=torch.optim.Adagrad, scale_lr="advised")


def test_a_client_never_reads_the_inputs_of_another_thread():
    layer = nn.Linear(4, 3)
    with input_sizes([3, 4]) as found:
        (thread := threading.Thread(target=layer, args=[torch.full((1, 4), 7.0)])).start()
        thread.join()
        for value in (0.0, 2.0, 3.0):
            nn.Linear(4, 4)(torch.ones(4))
            layer(torch.full((1, 4), value))
    assert found == [2.0]
    assert not nn.modules.module._global_forward_pre_hooks


IN_TURN = npl.FixedOrder(batch_size=3, records=CLIENTS)


def weights_after(plan, **options):
    server(plan, model := network(), torch.optim.Adam, **options).start(honest(scale=10), timeout=60)
    return parameters_to_vector(model.parameters())


@pytest.mark.parametrize("kind", KINDS)
def test_a_restart_after_every_round_changes_nothing(kind, tmp_path):
    plan, path = quiet_plan(IN_TURN, bands=2, sigma=0.03, **KINDS[kind]), tmp_path / "run.pt"
    for number in range(ROUNDS):
        server(plan, kind=torch.optim.Adam, checkpoint=path).start(
            honest(scale=10), num_rounds=number, timeout=60
        )
    torch.testing.assert_close(weights_after(plan, checkpoint=path), weights_after(plan))


@pytest.mark.filterwarnings("ignore:.*missing or out of date")
def test_a_saved_run_with_a_geometry_and_a_moving_clip_still_resumes(tmp_path):
    """The samples are of `weights_after`, stopped after 2 rounds. Never write them again."""
    plan, path = npl.Plan.load(SAMPLES / "flower-plan-moving-clip.json"), tmp_path / "run.pt"
    assert plan.fingerprint == quiet_plan(IN_TURN, bands=2, sigma=0.03, **KINDS["both, advised"]).fingerprint
    assert plan.fingerprint != replace(plan, clip_quantile=None).fingerprint
    shutil.copy(SAMPLES / "flower-checkpoint-3-moving-clip.pt", path)
    torch.testing.assert_close(weights_after(plan, checkpoint=path), weights_after(plan))


@pytest.mark.parametrize(
    "damage",
    [
        lambda saved: saved["aggregator"].update(clip=-1.0),
        lambda saved: saved["aggregator"].update(clip=None),
        lambda saved: saved["aggregator"].update(input_size=float("nan")),
        lambda saved: saved["aggregator"].update(votes=torch.zeros(3)),
        lambda saved: saved["aggregator"].pop("clip"),
        lambda saved: saved["aggregator"].update(voting_rounds=0),
        lambda saved: saved["aggregator"]["whiteners"].pop(),
        lambda saved: saved.update(measured=torch.zeros(2)),
    ],
)
def test_a_damaged_clip_or_geometry_is_refused(damage, tmp_path):
    plan, path = quiet_plan(**KINDS["both, advised"]), tmp_path / "run.pt"
    server(plan, checkpoint=path).start(honest(), num_rounds=2, timeout=60)
    damage(saved := torch.load(path))
    torch.save(saved, path)
    with pytest.raises(npl.NoiseplanError, match="damaged"):
        server(plan, checkpoint=path)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"clip_quantile": 1}, "between 0 and 1"), ({"privacy_unit": "record"}, "Only federated rounds")],
)
def test_a_plan_refuses_a_quantile_that_nothing_can_follow(change, words):
    with pytest.raises(npl.NoiseplanError, match=words):
        replace(quiet_plan(clip_quantile=0.2), **change)
