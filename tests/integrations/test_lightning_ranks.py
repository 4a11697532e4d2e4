"""Trainer.fit on two gloo processes, on loopback."""

import json
import os
import pickle

import numpy as np
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy

from noiseplan.errors import NoiseplanError

from ..support.lightning_ranks import Task, fit, run
from ..support.loops import flat, train_step
from ..support.processes import run_script

pytestmark = pytest.mark.xdist_group("lightning ranks")
NO_SEARCH_FOR_A_PORT = {"MASTER_PORT": "1"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fits")
    run_script("support.lightning_ranks", folder, NOISEPLAN_HOME=folder / "home", **NO_SEARCH_FOR_A_PORT)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(2)]


@pytest.fixture(scope="module")
def alone():
    model, optimizer, loader = run()
    for batch in loader:
        train_step(model, optimizer, batch)
    return pytest.approx(flat(model), abs=1e-5)


@pytest.mark.parametrize("case", ["before fit", "in setup", "manual", "resumed"])
def test_two_devices_train_the_model_that_a_plain_loop_does(ranks, alone, case):
    assert np.array_equal(*(rank[case]["weights"] for rank in ranks))
    assert ranks[0][case]["weights"] == alone


def test_one_rank_may_have_no_record_or_repeat_its_step_alone(ranks):
    rows = np.array([rank["before fit"]["rows"] for rank in ranks])
    assert ((rows == 0).sum(0) == 1).any()
    assert ranks[0]["repeats"] != ranks[1]["repeats"]


@pytest.mark.parametrize("case", ["unlike", "resumed unseeded"])
def test_ranks_without_a_seed_share_one_run_but_not_their_own_draws(ranks, case):
    one, other = (rank[case] for rank in ranks)
    assert one["run"] == other["run"]
    assert np.array_equal(one["weights"], other["weights"])
    assert one["seed"] != other["seed"]


def test_each_rank_logs_only_what_is_safe(ranks):
    for rank in ranks:
        assert rank["before fit"]["logs"] == pytest.approx({"lr": 0.1, "val_rank": 0.5})


@pytest.mark.filterwarnings("ignore:This state is of step", "ignore:.*missing or out of date")
def test_the_first_rank_saves_a_guarded_checkpoint_that_one_device_resumes(folder, ranks, alone):
    assert ranks[0]["saves"] > ranks[1]["saves"] == 0
    assert (path := folder / "two/step=8.ckpt").stat().st_mode & 0o777 == 0o600
    assert json.loads((folder / "two/step=8.ckpt.privacy.json").read_text())["steps_taken"] > 0
    assert fit(Task(run()), devices=1, resume=path)["weights"] == alone


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("begun", "began without"),
        ("other parts", "same checkpoint and max_physical_batch_size"),
        ("other plans", "the same plan"),
        ("gathering", "ranks communicated"),
        ("manual gathering", "ranks communicated"),
        ("sharded", "ModelParallelStrategy may shard"),
        ("mixed precision", "DDPStrategy's mixed_precision"),
        ("each alone", "run of its own"),
    ],
)
def test_what_is_not_one_run_is_refused_on_every_rank_before_a_step(ranks, case, words):
    for message, steps in (rank[case] for rank in ranks):
        assert words in message
        assert steps == 0


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_strategy_that_copies_the_run_is_refused(method, monkeypatch):
    """Each does here what it would do to start a process."""

    def start(function, args, **_):
        return pickle.dumps(args) if method == "spawn" else function(0, *args)

    monkeypatch.setattr(os, "environ", {**os.environ, **NO_SEARCH_FOR_A_PORT, "OMP_NUM_THREADS": "1"})
    monkeypatch.setattr(torch.multiprocessing, "start_processes", start)
    monkeypatch.setattr(DDPStrategy, "setup_distributed", lambda _: None)
    monkeypatch.setattr(DDPStrategy, "configure_ddp", lambda _: None)
    task = Task(run())
    del task.make
    with pytest.raises(NoiseplanError, match="never learn what they spent"):
        fit(task, devices=1, strategy=f"ddp_{method}")
