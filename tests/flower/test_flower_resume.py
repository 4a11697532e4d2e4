"""A restarted server continues its run, and never releases a round twice."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from noiseplan import certify
from noiseplan.errors import NoiseplanError
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import FixedOrder, Poisson
from noiseplan.privacy.spent.progress import Progress
from noiseplan.training.noise.randomness import Randomness

from ..support.federation import (
    Federation,
    as_server_app,  # noqa: F401
    client_plan,
    names,
    releases,
    strategy_of,
    unchanged,
    vector_model,
)
from ..support.plans import TOLERATED, covariance_error

SAMPLES = Path(__file__).parents[1] / "integrations" / "samples"
IN_TURN = FixedOrder(batch_size=2, records=6)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.pt"


@pytest.fixture
def plan():
    return client_plan(IN_TURN, 7, 3)


@pytest.mark.parametrize("sampling", [IN_TURN, Poisson(batch_size=2, records=6)])
def test_a_restart_after_every_round_keeps_the_covariance_and_the_separation(sampling, path):
    plan, noise, turns = client_plan(sampling, 9, 3), [], set()
    for number in range(1, 10):
        order = np.random.default_rng(number).permutation(names(6)).tolist()
        grid = Federation(names(6), unchanged)
        strategy = strategy_of(plan, vector_model(20_000), checkpoint=path, clients=order)
        assert strategy.rounds_done == number - 1
        noise.extend(releases(strategy, grid, plan, num_rounds=number))
        turns |= {(name, trained % 3) for trained, name in grid.trained}
    assert covariance_error(plan, noise) < TOLERATED
    assert sorted(name for name, _ in turns) == names(6)


SCHEDULES = {
    "numpy": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 9)),
    "milestones": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 5]),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=7),
    "table": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: [7, 6, 5, 4, 3, 2, 1][step]),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 4)], [3]
    ),
}


def adam_server(plan, schedule="numpy", **options):
    model = vector_model(6)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    return strategy_of(plan, model, optimizer, SCHEDULES[schedule](optimizer), insecure_seed=0, **options)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_resumed_run_equals_an_unbroken_one(schedule, plan, path):
    unbroken = adam_server(plan, schedule).start(Federation(names(6)))
    for stop in (0, 2, 2, 3, 7, None):
        grid = Federation(names(6))
        resumed = adam_server(plan, schedule, checkpoint=path).start(grid, num_rounds=stop)
    assert resumed.arrays["w"].data == unbroken.arrays["w"].data
    assert not grid.sent


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_scale_lr_multiplies_every_step_under_any_scheduler_and_over_restarts(schedule, plan, path):
    """The clients ignore the model, so Adam's steps are proportional to its rate."""
    plan = replace(plan, lr_scale=3)
    plain = adam_server(plan, schedule).start(Federation(names(6)))
    for stop in (0, 2, 2, 3, None):
        server = adam_server(plan, schedule, checkpoint=path, scale_lr=True)
        scaled = server.start(Federation(names(6)), num_rounds=stop)
    np.testing.assert_allclose(scaled.arrays["w"].numpy(), 3 * plain.arrays["w"].numpy(), rtol=1e-9)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_restart_that_applies_lr_scale_the_other_way_neither_doubles_nor_drops_it(by_hand, plan, path):
    def weights(by_hand, rounds=None, checkpoint=None):
        model = vector_model(6)
        optimizer = torch.optim.SGD(model.parameters(), 3.0 if by_hand else 1.0)
        options = {"scale_lr": not by_hand, "checkpoint": checkpoint, "insecure_seed": 0}
        strategy = strategy_of(replace(plan, lr_scale=3), model, optimizer, **options)
        return strategy.start(Federation(names(6)), num_rounds=rounds).arrays["w"].data

    weights(by_hand, 3, path)
    assert weights(not by_hand, None, path) == weights(by_hand=True)


@pytest.mark.parametrize("name", ["loop", "loop/run.pt", "x" * 400])
def test_a_checkpoint_path_that_cannot_be_a_file_is_refused(name, plan, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(NoiseplanError, match=r"must name a file|Cannot write"):
        strategy_of(plan, vector_model(6), checkpoint=tmp_path / name)


def test_a_round_is_on_disk_before_anyone_sees_it(plan, path):
    model, on_disk = vector_model(6), []
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    optimizer.register_step_pre_hook(lambda *_: on_disk.append(torch.load(path)["rounds_done"]))
    strategy_of(plan, model, optimizer, checkpoint=path).start(Federation(names(6)))
    assert on_disk == [1, 2, 3, 4, 5, 6, 7]
    assert path.stat().st_mode & 0o077 == 0


def test_a_crash_just_after_the_write_resumes_with_that_very_release(plan, path):
    model, seen = vector_model(6), []
    optimizer = torch.optim.SGD(model.parameters(), 1.0)

    def crash(*_):
        seen.append(model["w"].detach().clone())
        raise KeyboardInterrupt

    optimizer.register_step_post_hook(crash)
    with pytest.raises(KeyboardInterrupt):
        strategy_of(plan, model, optimizer, checkpoint=path).start(Federation(names(6)))
    again = vector_model(6)
    assert strategy_of(plan, again, checkpoint=path).rounds_done == 1
    assert torch.equal(again["w"], seen[0])


def test_a_failed_write_releases_nothing_and_loses_only_that_round(plan, path, monkeypatch):
    model, grid = vector_model(6), Federation(names(6))
    strategy = strategy_of(plan, model, checkpoint=path)
    strategy.start(grid, num_rounds=2)
    weights, content = model["w"].detach().clone(), path.read_bytes()

    def full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(NoiseplanError, match=r"No space.*not released"):
            strategy.start(grid)
    assert torch.equal(model["w"], weights)
    assert model["w"].grad is None
    assert path.read_bytes() == content
    assert not Path(f"{path}.tmp").exists()
    with pytest.raises(NoiseplanError, match="interrupted"):
        strategy.start(grid)
    assert strategy_of(plan, model, checkpoint=path).rounds_done == 2


def test_a_server_that_dies_waiting_for_replies_has_spent_nothing(plan, path):
    grid = Federation(names(6))
    with (
        patch("noiseplan.integrations.flower._strategy.exchange", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        strategy_of(plan, vector_model(6), checkpoint=path).start(grid)
    Path(f"{path}.tmp").write_bytes(b"left by a kill")
    assert len(releases(strategy_of(plan, vector_model(6), checkpoint=path), grid, plan)) == 7


def test_of_two_servers_on_one_checkpoint_only_one_releases_a_round(plan, path):
    model = vector_model(6)
    first, second = (strategy_of(plan, each, checkpoint=path) for each in (vector_model(6), model))
    first.start(Federation(names(6)), num_rounds=1)
    with pytest.raises(NoiseplanError, match="Another server"):
        second.start(Federation(names(6)))
    assert not model["w"].any()
    first.start(Federation(names(6)))
    assert first.rounds_done == 7


def test_a_node_cannot_change_its_name_over_a_restart(path):
    plan, grid = client_plan(FixedOrder(batch_size=2, records=2), 2), Federation(["client-000"])
    strategy_of(plan, vector_model(2), checkpoint=path).start(grid, num_rounds=1)
    grid.nodes[grid.node_of("client-000")] = "client-001"
    strategy_of(plan, vector_model(2), checkpoint=path).start(grid)
    assert grid.trained == [(1, "client-000")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: {"plan": client_plan(IN_TURN, 7, 2)}, "another plan"),
        (lambda model: {"clients": [*names(5), "newcomer"]}, "other clients"),
        (lambda model: {"model": vector_model(7)}, r"array w \(6,\) where this server has array w \(7,\)"),
        (lambda model: {"model": vector_model(6, torch.float32)}, "float64 where"),
        (lambda model: {"optimizer": torch.optim.Adam(model.parameters())}, "optimizer SGD where"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_nothing_is_lost(change, message, plan, path):
    strategy_of(plan, vector_model(6), checkpoint=path).start(Federation(names(6)), num_rounds=2)
    content, model = path.read_bytes(), vector_model(6)
    with pytest.raises(NoiseplanError, match=message):
        strategy_of(**{"plan": plan, "model": model, "checkpoint": path} | change(model))
    assert path.read_bytes() == content
    assert not model["w"].any()


def edited(**changes):
    return lambda path: torch.save(torch.load(path) | changes, path)


def flip_a_bit_of_the_history(path):
    content = bytearray(path.read_bytes())
    content[content.index(torch.load(path)["noise_history"].numpy().tobytes())] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "damaged"),
        (lambda path: torch.save({"w": torch.ones(6)}, path), "another kind of file"),
        (flip_a_bit_of_the_history, "corrupted"),
        (edited(version=99), "Upgrade"),
        (edited(lr_scale=0.0), "lr_scale"),
        (edited(rounds_done=-1), "rounds_done"),
        (edited(rounds_done=8), "damaged"),
        (edited(rounds_done=0), "damaged"),
        (edited(gradient=None), "damaged"),
        (edited(server={}), "damaged"),
        (edited(noise_history=torch.zeros(1, 6, dtype=torch.float64)), "damaged"),
        (edited(assignment=torch.zeros(6, dtype=torch.int64)), "order or groups"),
    ],
)
def test_a_damaged_checkpoint_is_refused_rather_than_started_over(damage, message, plan, path):
    strategy_of(plan, vector_model(6), checkpoint=path).start(Federation(names(6)), num_rounds=2)
    damage(path)
    content = path.read_bytes()
    with pytest.raises(NoiseplanError, match=message):
        strategy_of(plan, vector_model(6), checkpoint=path)
    assert path.read_bytes() == content


def test_a_scheduler_that_could_not_be_restored_is_refused_before_the_first_round(plan, path):
    model = vector_model(6)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scheduler = lr_scheduler.StepLR(optimizer, 2)
    scheduler.source = path
    with pytest.raises(NoiseplanError, match="cannot restore"):
        strategy_of(plan, model, optimizer, scheduler, checkpoint=path)
    assert not path.exists()


@pytest.fixture
def released_normal(monkeypatch):
    """The samples' noise was drawn by NumPy's own method."""

    def normal(own, step, size, dtype, purpose, _start):
        return own.stream(purpose, step).standard_normal(size, dtype)

    monkeypatch.setattr(Randomness, "normal", normal)


@pytest.fixture
def released_generator(monkeypatch, released_normal):
    """The samples were drawn from this one, under a seed."""
    monkeypatch.setattr(
        Randomness, "stream", lambda own, *use: np.random.Generator(np.random.PCG64DXSM(own.seed(*use)))
    )


def test_the_first_format_still_resumes(path, released_generator):
    """The sample is `adam_server` after 4 rounds. Never write it again."""
    plan = Plan.load(SAMPLES / "flower-plan.json")
    shutil.copy(SAMPLES / "flower-checkpoint-1.pt", path)
    strategy, grid = adam_server(plan, checkpoint=path), Federation(names(6))
    assert strategy.rounds_done == 4
    unbroken = adam_server(plan).start(Federation(names(6)))
    np.testing.assert_allclose(strategy.start(grid).arrays["w"].numpy(), unbroken.arrays["w"].numpy())
    assert {number for number, _ in grid.trained} == {5, 6, 7}


def test_the_second_format_still_resumes(path, released_generator):
    """The sample is `adam_server` after 4 rounds, scaled by an `lr_scale` of 3. Never write it again."""
    plan = Plan.load(SAMPLES / "flower-plan.json")
    shutil.copy(SAMPLES / "flower-checkpoint-2.pt", path)
    grid = Federation(names(6))
    resumed = adam_server(plan, checkpoint=path).start(grid)
    plain = adam_server(plan).start(Federation(names(6)))
    np.testing.assert_allclose(resumed.arrays["w"].numpy(), 3 * plain.arrays["w"].numpy())
    assert {number for number, _ in grid.trained} == {5, 6, 7}


@pytest.mark.filterwarnings("ignore:.*missing or out of date")
def test_the_third_format_still_resumes(path, released_normal):
    """The sample is `adam_server` after 4 rounds. Never write it again."""
    plan = Plan.load(SAMPLES / "flower-plan.json")
    shutil.copy(SAMPLES / "flower-checkpoint-3.pt", path)
    resumed, unbroken = (adam_server(plan, checkpoint=x).start(Federation(names(6))) for x in (path, None))
    np.testing.assert_allclose(resumed.arrays["w"].numpy(), unbroken.arrays["w"].numpy())


def test_a_crash_after_the_last_round_was_saved_does_not_reopen_it(plan, path):
    adam_server(plan, checkpoint=path).start(Federation(names(6)), num_rounds=6)
    older, strategy = path.read_bytes(), adam_server(plan, checkpoint=path)
    with patch.object(Progress, "reach", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        strategy.start(Federation(names(6)))
    assert adam_server(plan, checkpoint=path).rounds_done == 7
    path.write_bytes(older)
    with pytest.raises(NoiseplanError, match="older copy"):
        adam_server(plan, checkpoint=path)


def test_an_older_copy_of_the_checkpoint_is_refused_or_charged(plan, path, monkeypatch):
    adam_server(plan, checkpoint=path).start(Federation(names(6)), num_rounds=2)
    older, twin = (
        path.read_bytes(),
        adam_server(plan, checkpoint=shutil.copy(path, path.with_name("twin.pt"))),
    )
    (strategy := adam_server(plan, checkpoint=path)).start(Federation(names(6)), num_rounds=3)
    assert (
        strategy.epsilon_spent()
        == certify(plan.noise_multipliers[:3], plan.sampling, 1e-5, bands=plan.bands).epsilon
    )
    path.write_bytes(older)
    with pytest.raises(NoiseplanError, match="older copy, of round 2"):
        adam_server(plan, checkpoint=path)
    with pytest.raises(NoiseplanError, match="older copy, of round 2"):
        twin.start(Federation(names(6)))
    monkeypatch.setenv("NOISEPLAN_HOME", str(path.with_name("new home")))
    with pytest.raises(NoiseplanError, match="older copy, of round 2"):
        adam_server(plan, checkpoint=path)
    shutil.rmtree(path.with_name(".noiseplan"))
    with pytest.warns(UserWarning, match="counts as having gone on to its end"):
        adam_server(plan, checkpoint=path).start(Federation(names(6)))
    assert adam_server(plan, checkpoint=path).epsilon_spent() > 1.1 * plan.epsilon
