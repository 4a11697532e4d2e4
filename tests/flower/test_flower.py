"""What a round computes, who takes part, and what comes out."""

import copy
import logging
import random
import time
import warnings

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import (
    DifferentialPrivacyClientSideFixedClipping,
    DifferentialPrivacyServerSideFixedClipping,
    Strategy,
)
from torch import nn

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.sampling import AnyBatches, FixedOrder, Poisson

from ..support.federation import (
    CLIP,
    Federation,
    as_server_app,  # noqa: F401
    client_plan,
    index_of,
    names,
    pushing_own_axis,
    record,
    releases,
    strategy_of,
    sums,
    unchanged,
    use_flowers_exchange,
    vector_model,
)
from ..support.plans import GEOMETRY, TOLERATED, covariance_error

IN_TURN = FixedOrder(batch_size=2, records=6)
EVERYONE = FixedOrder(batch_size=3, records=3)


@pytest.mark.parametrize(
    ("sampling", "bands", "secure"),
    [
        (IN_TURN, 1, False),
        (IN_TURN, 3, False),
        (IN_TURN, 3, True),
        (Poisson(batch_size=2, records=8), 1, False),
        (Poisson(batch_size=2, records=8), 4, False),
        (AnyBatches(batch_size=2), 1, False),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_noise_has_the_plans_variance_and_covariance(sampling, bands, secure, dtype):
    plan = client_plan(sampling, 8, bands)
    strategy = strategy_of(plan, vector_model(20_000, dtype), secure=secure)
    noise = releases(strategy, Federation(names(6), unchanged), plan)
    assert covariance_error(plan, noise) < TOLERATED
    assert covariance_error(plan, noise * 0.93) > TOLERATED


@pytest.mark.parametrize("fate", ["absent", "failing", "silent"])
def test_a_round_without_any_reply_is_noised_and_counted(fate):
    plan = client_plan(IN_TURN, 6, 3)
    train = (lambda *_: 1 / 0) if fate == "failing" else (lambda *_: None)
    strategy = strategy_of(plan, vector_model(20_000))
    noise = releases(strategy, Federation([] if fate == "absent" else names(6), train), plan)
    assert covariance_error(plan, noise) < TOLERATED
    assert strategy.rounds_done == 6


def test_noise_and_cohorts_ignore_the_global_generators():
    plan, runs = client_plan(Poisson(batch_size=10, records=30), 3), []
    for _ in range(2):
        np.random.seed(0)  # noqa: NPY002
        random.seed(0)
        torch.manual_seed(0)
        grid = Federation(names(30), unchanged)
        runs.append((releases(strategy_of(plan, vector_model(5)), grid, plan), sorted(grid.trained)))
    assert not np.isclose(runs[0][0], runs[1][0], rtol=1e-9).any()
    assert runs[0][1] != runs[1][1]


SERVERS = {
    "FedAvg": lambda parameters: torch.optim.SGD(parameters, 0.8),
    "FedAvgM": lambda parameters: torch.optim.SGD(parameters, 0.5, momentum=0.9),
    "FedAdam": lambda parameters: torch.optim.Adam(parameters, 0.1),
}


@pytest.mark.parametrize("server", SERVERS)
@pytest.mark.parametrize("smooth", [False, True])
def test_a_run_matches_a_plain_loop_in_which_the_optimizer_sees_only_noisy_gradients(server, smooth):
    plan = client_plan(IN_TURN, 7, 2, smooth_clip=smooth)
    torch.manual_seed(0)
    model = nn.Linear(3, 2).double()
    twin = copy.deepcopy(model)
    goals, paces = np.random.default_rng(0).normal(size=6), [0, 0.01, 0.03, 0.2, 1, 30]

    def train(name, weights, number):
        return {key: w + paces[index_of(name)] * (goals[index_of(name)] - w) for key, w in weights.items()}

    def serving(model):
        optimizer = SERVERS[server](model.parameters())
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    grid = Federation(names(6), train)
    result = strategy_of(plan, model, *serving(model), insecure_seed=3).start(grid)

    noise = releases(strategy_of(plan, vector_model(8), insecure_seed=3), Federation([]), plan)
    optimizer, scheduler = serving(twin)
    for step in range(7):
        total, weights = noise[step], nn.utils.parameters_to_vector(twin.parameters()).detach().numpy()
        for name in (name for number, name in grid.trained if number == step + 1):
            delta = train(name, {"w": weights}, step)["w"] - weights
            norm = np.linalg.norm(delta)
            total = total + delta * CLIP / (np.hypot(norm, CLIP) if smooth else max(norm, CLIP))
        gradient = torch.tensor(-total / 2)
        twin.weight.grad, twin.bias.grad = gradient[:6].view(2, 3), gradient[6:]
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-10, atol=1e-10)
    torch.testing.assert_close(dict(result.arrays.to_torch_state_dict()), dict(model.state_dict()))


def claiming_examples(replies):
    for reply in replies:
        if reply.has_content():
            examples = 1000 ** (reply.metadata.src_node_id % 3)
            reply.content["metrics"] = MetricRecord({"num-examples": examples, "loss": 0.31415})
    return replies


def test_clients_weigh_the_same_whatever_examples_they_claim():
    grid = Federation(names(3))
    grid.tamper = claiming_examples
    np.testing.assert_allclose(sums(client_plan(EVERYONE, 2), grid), np.ones((2, 3)))


@pytest.mark.parametrize("train", [lambda: 1 / 0, lambda: None], ids=["error", "timeout"])
def test_a_failed_client_neither_discards_the_round_nor_changes_the_divisor(train):
    grid = Federation(names(3), lambda *call: train() if call[0] == "client-001" else pushing_own_axis(*call))
    np.testing.assert_allclose(sums(client_plan(EVERYONE, 2), grid), [[1, 0, 1]] * 2, atol=1e-9)


def raw(data, stype="numpy.ndarray"):
    return {"arrays": ArrayRecord({"w": Array("float64", (3,), stype, data)})}


BAD_REPLIES = {
    "nan": {"arrays": record({"w": [1, np.nan, 1]})},
    "infinite": {"arrays": record({"w": [1, -np.inf, 1]})},
    "overflowing": {"arrays": record({"w": [1e300, 1e300, 1]})},
    "short": {"arrays": record({"w": [1.0, 1.0]})},
    "broadcastable": {"arrays": record({"w": [1.0]})},
    "reshaped": {"arrays": record({"w": [[1.0, 1.0, 1.0]]})},
    "integer": {"arrays": record({"w": [1, 1, 1]})},
    "complex": {"arrays": record({"w": [1j, 1, 1]})},
    "text": {"arrays": record({"w": ["1", "1", "1"]})},
    "misnamed": {"arrays": record({"v": [1.0, 1.0, 1.0]})},
    "no record": {},
    "two records": {"arrays": record({"w": np.ones(3)}), "more": record({"w": np.ones(3)})},
    "empty bytes": raw(b""),
    "truncated bytes": raw(Array(np.ones(3)).data[:-4]),
    "another encoding": raw(b"123", "safetensors"),
    "nameless": {"arrays": record({"w": np.ones(3)}), "noiseplan": ConfigRecord()},
    "another's name": {
        "arrays": record({"w": np.ones(3)}),
        "noiseplan": ConfigRecord({"client-name": "client-000"}),
    },
}


@pytest.mark.parametrize("case", BAD_REPLIES)
def test_an_unusable_reply_counts_as_zero_in_silence(case):
    grid = Federation(names(3))

    def spoil(replies):
        for reply in replies:
            if reply.metadata.src_node_id == grid.node_of("client-001"):
                reply.content = RecordDict({"noiseplan": reply.content["noiseplan"], **BAD_REPLIES[case]})
        return replies

    grid.tamper = spoil
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        np.testing.assert_allclose(sums(client_plan(EVERYONE, 2), grid), [[1, 0, 1]] * 2, atol=1e-9)


def test_bytes_that_numpy_warns_of_leave_no_trace():
    grid = Federation(names(3))

    def rewrite(replies):
        for reply in replies:
            data = reply.content["arrays"]["w"].data.replace(b"(3,), } ", b"(3L,), }")
            reply.content["arrays"] = raw(data)["arrays"]
            with pytest.warns(UserWarning, match="npy"):
                reply.content["arrays"]["w"].numpy()
        return replies

    grid.tamper = rewrite
    with warnings.catch_warnings(record=True, action="always") as seen:
        assert sums(client_plan(FixedOrder(batch_size=1, records=3), 1), grid).any()
    assert not [each for each in seen if "npy" in str(each.message)]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_no_update_of_any_size_or_precision_moves_the_sum_by_more_than_the_clip(dtype):
    stream = np.random.default_rng(0)
    sizes = np.geomspace(20, np.sqrt(np.finfo(dtype).max) if dtype is np.float16 else 1e36, 12)

    def train(name, weights, number):
        return {"w": (weights["w"] + stream.uniform(-1, 1, 500) * sizes[number - 1]).astype(dtype)}

    found = sums(client_plan(FixedOrder(batch_size=1, records=1), 12), Federation(names(1), train), 500)
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, rtol=1e-12)


@pytest.mark.parametrize("in_one_pull", [False, True])
def test_repeated_late_and_uninvited_replies_are_ignored(in_one_pull, monkeypatch):
    if in_one_pull:
        use_flowers_exchange(monkeypatch)
    grid, earlier = Federation(names(6)), []

    def flood(replies):
        uninvited = copy.deepcopy(earlier[-2:])
        for reply in uninvited:
            reply.metadata.group_id = replies[0].metadata.group_id
        flooded = [*earlier, *uninvited, *replies, *replies]
        earlier.extend(copy.deepcopy(replies))
        for reply in earlier[-2:]:
            reply.content["arrays"] = record({"w": np.full(6, -1e6)})
        return flooded

    grid.tamper = flood
    plan = client_plan(IN_TURN, 7)
    np.testing.assert_allclose(sums(plan, grid), sums(plan, Federation(names(6))), atol=1e-9)


def test_buffers_integers_and_frozen_parameters_never_come_from_clients():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2), nn.Linear(2, 2))
    model[3].weight = model[2].weight
    model[0].bias.requires_grad_(False).grad = torch.ones(2)
    before = copy.deepcopy(model.state_dict())
    grid = Federation(names(3), lambda name, weights, number: {key: w + 5 for key, w in weights.items()})
    after = (
        strategy_of(client_plan(EVERYONE, 2), model)
        .start(grid, ArrayRecord(before))
        .arrays.to_torch_state_dict()
    )
    kept = {key for key in before if torch.equal(before[key], after[key])}
    assert kept == {"0.bias", "1.running_mean", "1.running_var", "1.num_batches_tracked"}
    assert after["1.num_batches_tracked"].dtype == torch.int64
    assert torch.equal(after["2.weight"], after["3.weight"])


def test_cohorts_in_turn_give_each_client_one_round_a_pass():
    found = sums(client_plan(FixedOrder(batch_size=2, records=7), 9, 3), Federation(names(7))).round(6)
    np.testing.assert_array_equal(found[3:], found[:-3])
    np.testing.assert_array_equal(found.sum(1), 2)
    assert sorted(found[:3].sum(0)) == [0, 1, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("bands", [1, 3])
def test_poisson_cohorts_vary_in_size_and_keep_their_groups(bands):
    plan = client_plan(Poisson(batch_size=3, records=18), 240, bands)
    grid = Federation(names(18), unchanged)
    strategy_of(plan, vector_model(1), insecure_seed=0).start(grid)
    assert all(len({number % bands for number in grid.rounds_of(name)}) == 1 for name in names(18))
    sizes = np.bincount([number - 1 for number, _ in grid.trained], minlength=240)
    assert sizes.mean() == pytest.approx(3, abs=0.4)
    within_groups = np.mean([sizes[group::bands].var() for group in range(bands)])
    assert within_groups == pytest.approx(3 * (1 - bands / 6), rel=0.3)
    assert sizes.min() == 0


@pytest.mark.parametrize("sampling", [FixedOrder(batch_size=3, records=9), Poisson(batch_size=3, records=9)])
@pytest.mark.parametrize("seed", range(3))
def test_joining_leaving_and_reconnecting_only_ever_cost_a_client_its_own_turns(sampling, seed):
    plan, stream = client_plan(sampling, 18, 3), np.random.default_rng(seed)
    present = stream.random((19, 9)) < 0.7
    grid = Federation([])

    def churn(done):
        for name, is_present in zip(names(9), present[done], strict=True):
            if not is_present or stream.random() < 0.5:
                grid.leave(name)
            if is_present and name not in grid.nodes.values():
                grid.join(name)

    turns = sums(plan, Federation(names(9)))
    assert turns.sum() > 30
    np.testing.assert_allclose(sums(plan, grid, between=churn), turns * present[:18], atol=1e-9)


def test_a_name_that_two_nodes_claim_rests_until_one_is_left():
    grid = Federation(names(3))
    first = grid.node_of("client-001")
    events = {1: lambda: grid.join("client-001"), 2: lambda: grid.nodes.pop(first)}
    found = sums(client_plan(EVERYONE, 3), grid, between=lambda done: events.get(done, bool)())
    np.testing.assert_allclose(found, [[1, 1, 1], [1, 0, 1], [1, 1, 1]], atol=1e-9)
    assert grid.rounds_of("client-001") == [1, 3]


def test_a_node_that_takes_another_name_serves_in_neither_place():
    grid = Federation(names(2))
    node = grid.node_of("client-001")
    found = sums(
        client_plan(EVERYONE, 3), grid, between=lambda done: done and grid.nodes.update({node: "client-002"})
    )
    np.testing.assert_allclose(found, [[1, 1, 0], [1, 0, 0], [1, 0, 0]], atol=1e-9)


@pytest.mark.parametrize("wrong", ["client-099", 2, ""])
def test_a_node_without_an_enrolled_name_gets_no_model_until_it_has_one(wrong):
    grid = Federation([*names(2), wrong])
    node = grid.node_of(wrong)
    fix = lambda done: done == 2 and grid.nodes.update({node: "client-002"})  # noqa: E731
    found = sums(client_plan(EVERYONE, 3), grid, between=fix)
    np.testing.assert_allclose(found, [[1, 1, 0], [1, 1, 0], [1, 1, 1]], atol=1e-9)
    assert sum(m.metadata.dst_node_id == node and bool(m.content) for m in grid.sent) == 1


def test_a_node_that_is_slow_to_give_its_name_is_waited_for_once_and_joins_later(monkeypatch):
    naps = []
    monkeypatch.setattr(time, "sleep", naps.append)
    monkeypatch.setattr(time, "monotonic", lambda: sum(naps))
    grid = Federation(names(3))
    grid.mute.add(grid.node_of("client-002"))
    found = sums(
        client_plan(EVERYONE, 4), grid, between=lambda done: done == 3 and grid.mute.clear(), timeout=5
    )
    np.testing.assert_allclose(found[:, 2], [0, 0, 0, 1], atol=1e-9)
    assert sum(naps) == pytest.approx(5)


def test_logs_and_results_tell_nothing_of_the_clients(caplog):
    plan, seen = client_plan(Poisson(batch_size=3, records=6), 5), []
    mixed = Federation(
        [*names(6), "client-000", "stranger"],
        lambda name, weights, number: {"w": weights["w"] * [1, np.nan, 1e308, 2, 3][index_of(name)]},
    )
    mixed.tamper = claiming_examples
    for grid in (mixed, Federation([])):
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "flwr"), np.errstate(over="ignore"):
            strategy = strategy_of(plan, vector_model(6), insecure_seed=0)
            result = strategy.start(grid, evaluate_fn=lambda done, _: MetricRecord({"done": done}))
        servers = [each.getMessage() for each in caplog.records if each.name != "noiseplan.client"]
        seen.append((servers, repr(result)))
        assert result.train_metrics_clientapp == result.evaluate_metrics_clientapp == {}
        assert list(result.evaluate_metrics_serverapp) == [0, 1, 2, 3, 4, 5]
    assert "[ROUND 5/5]" in seen[0][0]
    assert len(mixed.trained) > 5
    assert seen[0] == seen[1]
    assert {message.metadata.message_type for message in mixed.sent} == {"train", "query.client_name"}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda strategy: strategy,
        lambda strategy: DifferentialPrivacyServerSideFixedClipping(strategy, 1.0, 1.0, 3),
        lambda strategy: DifferentialPrivacyClientSideFixedClipping(strategy, 1.0, 1.0, 3),
    ],
)
def test_flowers_own_loop_and_wrappers_are_refused_before_any_client_is_asked(wrap):
    model, grid = vector_model(3), Federation(names(3))
    strategy = strategy_of(client_plan(EVERYONE, 3), model)
    with pytest.raises(NoiseplanError, match=r"Call PlanStrategy\.start"):
        Strategy.start(wrap(strategy), grid, ArrayRecord(model.state_dict()), 3)
    assert (grid.sent, strategy.rounds_done) == ([], 0)
    strategy.start(grid)
    assert strategy.rounds_done == 3


def test_a_client_gets_the_config_and_sends_only_its_weights_and_name():
    grid, replies, config = Federation(names(3)), list[Message](), ConfigRecord({"lr": 0.1})
    grid.tamper = lambda found: replies.extend(found) or found
    strategy_of(client_plan(EVERYONE, 1), vector_model(3)).start(grid, train_config=config)
    assert dict(grid.sent[-1].content["config"]) == {"lr": 0.1, "server-round": 1}
    assert dict(config) == {"lr": 0.1}
    assert [set(reply.content) for reply in replies] == [{"arrays", "noiseplan"}] * 3


def test_a_geometry_for_other_layers_is_left_out_with_a_warning():
    plan = client_plan(IN_TURN, 3, 3, geometry=GEOMETRY)
    with pytest.warns(UserWarning, match="goes without it"):
        strategy = strategy_of(plan, vector_model(20_000))
    assert covariance_error(plan, releases(strategy, Federation(names(6), unchanged), plan)) < TOLERATED
