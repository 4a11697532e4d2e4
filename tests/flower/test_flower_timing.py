"""Whether a client counts depends on its own timing alone."""

import math
import random
import threading
import time

import numpy as np
import pytest
from flwr.app import Message, MetricRecord, RecordDict

from noiseplan.integrations.flower import _exchange
from noiseplan.privacy.sampling import FixedOrder

from ..support.federation import (
    TIMEOUT,
    Federation,
    as_server_app,  # noqa: F401
    client_plan,
    is_training,
    names,
    strategy_of,
    sums,
    vector_model,
)

ODD = "client-000"


def everyone(count, rounds=2):
    return client_plan(FixedOrder(batch_size=count, records=count), rounds)


def punctual(count):
    """All but the odd client reply after the first pull, and before the deadline."""
    grid = Federation(names(count))
    grid.delays = dict.fromkeys(names(count)[1:], TIMEOUT * 0.9)
    return grid


@pytest.fixture
def stall(monkeypatch):
    """An upload that outlasts the test."""
    monkeypatch.setattr(_exchange, "GRACE_SECONDS", 1.0)
    end = threading.Event()
    yield lambda: end.wait(60)
    end.set()


def test_replies_that_come_between_the_last_pause_and_the_deadline_count():
    np.testing.assert_allclose(sums(everyone(4), punctual(4)), np.ones((2, 4)))


def test_an_upload_that_runs_past_the_deadline_costs_nobody_their_reply():
    grid = punctual(50)
    grid.transfer = lambda name, message: name == ODD and is_training(message) and time.sleep(3 * TIMEOUT)
    np.testing.assert_allclose(sums(everyone(50), grid), np.ones((2, 50)))


def test_a_stalled_upload_neither_loses_the_punctual_nor_admits_the_late_in_any_round(stall):
    grid = punctual(4)
    grid.delays["client-003"] = 0.8  # it comes while the round still waits for the upload
    grid.transfer = lambda name, message: name == ODD and is_training(message) and stall()
    np.testing.assert_allclose(sums(everyone(4), grid), [[0, 1, 1, 0]] * 2, atol=1e-9)


def test_a_reply_that_misses_its_grace_does_not_count_while_another_is_awaited(monkeypatch):
    monkeypatch.setattr(_exchange, "GRACE_SECONDS", 0.01)
    grid = Federation(names(2))
    grid.transfer = lambda name, message: time.sleep(TIMEOUT * 3)
    request = _exchange.Question(grid, Message(RecordDict(), grid.node_of(ODD), "query.client_name"))
    request.listen(TIMEOUT, crowd=1)
    request._thread.join()
    assert request.reply is None
    request.listen(0, crowd=1)  # as the next round does for a name
    assert request.reply.has_content()


@pytest.mark.parametrize("question", ["train", "query.client_name"])
def test_a_reply_that_raises_as_it_is_pulled_costs_only_its_own_client(question):
    grid = Federation(names(3))
    grid.transfer = lambda name, message: name == ODD and message.metadata.message_type == question and 1 / 0
    # A round that sat out this timeout for the lost reply would hang the test.
    np.testing.assert_allclose(sums(everyone(3), grid, timeout=3600), [[0, 1, 1]] * 2, atol=1e-9)


def test_a_pull_that_fails_once_is_tried_again():
    grid, failed = Federation(names(3)), set()
    pull = grid.pull_messages
    grid.pull_messages = lambda ids: pull(ids) if ids[0] in failed else failed.add(ids[0]) or 1 / 0
    np.testing.assert_allclose(sums(everyone(3), grid), np.ones((2, 3)))


@pytest.mark.parametrize("other", names(2))
def test_a_mislabelled_reply_does_not_take_anothers_place(other):
    grid = Federation(names(2))
    grid.delays[other] = TIMEOUT * 0.9

    def mislabel(replies):
        for reply in replies:
            reply.metadata.__dict__["_src_node_id"] = grid.node_of(other)
        return replies

    grid.tamper = mislabel
    np.testing.assert_allclose(sums(everyone(2), grid), [[name == other for name in names(2)]] * 2, atol=1e-9)


PUSHES = {
    "slow": (lambda push, messages: time.sleep(2 * TIMEOUT) or push(messages), 1),
    "dropped": (lambda push, messages: [], 0),
    "without an id": (lambda push, messages: [""], 0),
    "raising": (lambda push, messages: 1 / 0, 0),
}


@pytest.mark.parametrize("case", PUSHES)
def test_a_bad_push_concerns_only_its_own_client(case):
    grid, (spoiled, counts) = punctual(3), PUSHES[case]
    push, node = grid.push_messages, grid.node_of(ODD)
    grid.push_messages = lambda batch: (
        spoiled(push, batch)
        if any(message.metadata.dst_node_id == node for message in batch)
        else push(batch)
    )
    np.testing.assert_allclose(sums(everyone(3), grid), [[counts, 1, 1]] * 2, atol=1e-9)


@pytest.mark.parametrize("broken", [["push_messages"], ["pull_messages", "get_node_ids"]])
def test_a_broken_superlink_stops_the_run_before_the_round_is_spent(broken):
    grid, strategy = Federation(names(3)), strategy_of(everyone(3), vector_model(3))
    strategy.start(grid, num_rounds=1)
    online = grid.get_node_ids()

    def list_nodes_and_break():
        for method in broken:
            setattr(grid, method, lambda *_: 1 / 0)
        return online

    grid.get_node_ids = list_nodes_and_break
    with pytest.raises(ZeroDivisionError):
        strategy.start(grid)
    assert strategy.rounds_done == 1


def test_a_stalled_name_keeps_no_other_name_out(stall):
    grid = Federation(names(3))
    grid.transfer = lambda name, message: name == ODD and stall()
    np.testing.assert_allclose(sums(everyone(3, 3), grid), [[0, 1, 1]] * 3, atol=1e-9)


def test_the_wait_for_a_newcomers_name_gives_no_other_node_more_time():
    grid = Federation(["client-001", "client-002"])
    grid.mute.add(slow := grid.node_of("client-002"))

    def arrive(done):
        if done == 1:
            grid.join(ODD)

    def answer_slowly(name, message):
        if name == ODD and not is_training(message):
            time.sleep(0.5)
            grid.mute.discard(slow)
            time.sleep(0.3)

    grid.transfer = answer_slowly
    found = sums(everyone(3, 3), grid, between=arrive)
    np.testing.assert_allclose(found, [[0, 1, 0], [1, 1, 0], [1, 1, 1]], atol=1e-9)


def test_a_mute_node_does_not_hide_a_quorum_that_connects_after_it():
    grid = Federation([ODD])
    grid.mute.add(grid.node_of(ODD))
    listings = iter([[], ["client-001", "client-002"]])

    def list_nodes():
        for name in next(listings, []):
            grid.join(name)
        return list(grid.nodes)

    grid.get_node_ids = list_nodes
    strategy_of(everyone(3, 1), vector_model(3), min_clients=2).start(grid, timeout=1)
    assert sorted(grid.trained) == [(1, "client-001"), (1, "client-002")]


def test_flowers_retries_do_not_show_in_what_the_server_draws():
    """Flower jitters each retry of an unfinished upload with the global `random`."""

    def draws(retries, seed):
        grid = Federation(names(3))
        grid.transfer = lambda name, message: [random.random() for _ in range(retries)]
        random.seed(0)
        result = strategy_of(everyone(3), vector_model(3), insecure_seed=seed).start(
            grid, evaluate_fn=lambda done, _: MetricRecord({"draw": random.random()}) if done else None
        )
        assert random.getstate() == random.Random(0).getstate()
        return [metrics["draw"] for metrics in result.evaluate_metrics_serverapp.values()]

    assert draws(0, seed=1) == draws(2, seed=1)
    assert not any(map(math.isclose, draws(0, seed=None), draws(0, seed=None)))
