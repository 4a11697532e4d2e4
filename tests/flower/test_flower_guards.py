"""What the strategy and the client refuse."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord
from torch.optim import SGD, lr_scheduler

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.sampling import FixedOrder

from ..support.federation import (
    Federation,
    as_server_app,  # noqa: F401
    client_plan,
    names,
    record,
    strategy_of,
    vector_model,
)
from ..support.plans import plan_of

IN_TURN = FixedOrder(batch_size=2, records=6)


@pytest.fixture
def plan():
    return client_plan(IN_TURN, 3, 2)


def other_optimizer():
    return SGD(vector_model(6).parameters(), 1.0)


def on_plateau(model):
    optimizer = SGD(model.parameters(), 1.0)
    return {"optimizer": optimizer, "scheduler": lr_scheduler.ReduceLROnPlateau(optimizer)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: {"plan": plan_of(IN_TURN, 3)}, "protects each record"),
        (lambda _: {"clients": 6}, "every client's name"),
        (lambda _: {"clients": "abcdef"}, "every client's name"),
        (lambda _: {"clients": [0.5] * 6}, "every client's name"),
        (lambda _: {"clients": [*names(5), "client-000"]}, "appears twice"),
        (lambda _: {"clients": names(7)}, "7 names"),
        (lambda _: {"clients": [*range(5), "0"]}, "appears twice"),
        (lambda _: {"scale_lr": "advised"}, "needs a plan that advises"),
        (lambda _: {"min_clients": 7}, "more than there are"),
        (lambda _: {"min_clients": 1.5}, "min_clients must be"),
        (lambda _: {"noise_memory": 47}, "48 bytes"),
        (lambda _: {"secure": True, "insecure_seed": 0}, "contradict"),
        (lambda _: {"checkpoint": True}, "a path, or None"),
        (lambda _: {"checkpoint": "."}, "must name a file"),
        (lambda _: {"checkpoint": "no/such/folder/run.pt"}, "folder that exists"),
        (lambda _: {"model": record({"w": [0.0]}), "optimizer": other_optimizer()}, "torch.nn.Module"),
        (lambda _: {"model": vector_model(6, torch.bfloat16)}, "float32 or float64"),
        (lambda model: model.register_buffer("b", torch.ones(1).to_sparse()) or {}, "cannot send"),
        (lambda _: {"optimizer": other_optimizer()}, "exactly the model's"),
        (lambda model: {"optimizer": torch.optim.LBFGS(model.parameters())}, "one dense gradient"),
        (lambda _: {"scheduler": lr_scheduler.StepLR(other_optimizer(), 1)}, "built on server_optimizer"),
        (on_plateau, "fixed torch LR schedule"),
    ],
)
def test_bad_arguments(change, message, plan):
    model = vector_model(6)
    with pytest.raises(NoiseplanError, match=message):
        strategy_of(**{"plan": plan, "model": model} | change(model))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_rounds": 4}, "certifies 3"),
        ({"num_rounds": -1}, "num_rounds must be"),
        ({"timeout": float("nan")}, "timeout must be"),
        ({"evaluate_config": ConfigRecord()}, "without noise"),
        ({"initial_arrays": record({"w": np.ones(6)})}, "not the model's"),
        ({"initial_arrays": record({"v": np.zeros(6)})}, "every trained parameter"),
        ({"initial_arrays": record({})}, "every trained parameter"),
        ({"initial_arrays": {"w": np.zeros(6)}}, "must be an ArrayRecord"),
    ],
)
def test_a_bad_start_sends_nothing(arguments, message, plan):
    grid = Federation(names(6))
    with pytest.raises(NoiseplanError, match=message):
        strategy_of(plan, vector_model(6)).start(grid, **arguments)
    assert not grid.sent


def test_no_budget_is_spent_until_a_cohorts_worth_of_clients_has_connected(plan):
    strategy, grid = strategy_of(plan, vector_model(6), min_clients=None), Federation(["client-000", "typo"])
    with pytest.raises(NoiseplanError, match="Fewer than 2 of the clients"):
        strategy.start(grid, timeout=0.01)
    assert strategy.rounds_done == 0
    grid.join("client-001")
    strategy.start(grid)
    assert strategy.rounds_done == 3


def test_rounds_run_once_in_order_and_stop_at_the_plans_end(plan):
    strategy, grid = strategy_of(plan, vector_model(6)), Federation(names(6))

    def meddle(done, _):
        with pytest.raises(NoiseplanError, match="configure_train first" if done < 3 else "budget is spent"):
            strategy.aggregate_train(done + 1, [])
        for number in (done, done + 2):
            with pytest.raises(NoiseplanError, match=f"Round {done + 1} is due|budget is spent"):
                strategy.configure_train(number, None, ConfigRecord(), grid)

    strategy.start(
        grid, num_rounds=1, evaluate_fn=lambda done, arrays: meddle(done, arrays) if done else None
    )
    with pytest.raises(NoiseplanError, match="not the model's"):
        strategy.start(grid, record({"w": np.ones(6)}))
    final = strategy.start(grid, evaluate_fn=lambda done, arrays: meddle(done, arrays) if done > 1 else None)
    final = final.arrays["w"].data
    with pytest.warns(UserWarning, match="All 3 rounds of this plan are already done"):
        assert strategy.start(grid).arrays["w"].data == final
    assert len(grid.trained) == 6


def test_a_client_needs_no_torch():
    code = "import sys, noiseplan.integrations.flower; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_rounds_are_not_wasted():
    plan, grid = client_plan(FixedOrder(batch_size=20, records=20), 12, sigma=0.5), Federation([])
    with pytest.warns(UserWarning, match="no signal.*count as zero"):
        strategy_of(plan, vector_model(6), insecure_seed=0).start(grid)
    for rate, words in [(0.0, "learning rate is 0"), (1e300, "overflow")]:
        with pytest.raises(NoiseplanError, match=words):
            strategy_of(plan, model := vector_model(6), torch.optim.SGD(model.parameters(), rate))
    strategy = strategy_of(plan, model, torch.optim.SGD(model.parameters(), 1, weight_decay=1e100))
    with pytest.raises(NoiseplanError, match="overflowed"):
        strategy.start(grid)
    assert strategy.rounds_done == 3
    with pytest.raises(NoiseplanError, match="w is NaN or infinite"):
        strategy_of(plan, model)
