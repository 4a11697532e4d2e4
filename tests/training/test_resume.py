import io
import os
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import FixedOrder
from noiseplan.privacy.spent import statement

from ..support.geometries import learning_plan
from ..support.loops import SAMPLINGS, classifier, flat, named_plan, noise_only, observe, resealed, train_step
from ..support.plans import TOLERATED, covariance_error
from ..support.processes import ENVIRONMENT, KILLED, TESTS

SAMPLES = Path(__file__).parents[1] / "integrations" / "samples"


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def check_run(plan, noises, batches):
    assert covariance_error(plan, noises) < TOLERATED
    period = plan.sampling.period(plan.bands)
    for record in range(18):
        assert len({step % period for step, batch in enumerate(batches) if record in batch}) <= 1
    if isinstance(plan.sampling, FixedOrder):
        assert batches[period:] == batches[:-period]


def resumed(plan, checkpoint, **options):
    model, optimizer, loader = noise_only(plan, **options)
    optimizer.load_state_dict(checkpoint)
    assert len(loader) == plan.steps - optimizer.steps_taken
    return observe(plan, model, optimizer, loader)


@pytest.mark.parametrize("name", SAMPLINGS)
def test_an_interruption_at_any_step_keeps_the_covariance_and_the_separation(name):
    plan = named_plan(name)
    for stop in range(plan.steps + 1):
        model, optimizer, loader = noise_only(plan)
        noises, batches = observe(plan, model, optimizer, loader, until=stop)
        more_noises, more_batches = resumed(plan, through_a_file(optimizer.state_dict()))
        check_run(plan, noises + more_noises, batches + more_batches)


@pytest.mark.parametrize(
    ("plan_for", "name"),
    [*product([named_plan], SAMPLINGS), *product([learning_plan], ["fixed", "poisson-correlated"])],
)
def test_a_seeded_run_restarted_at_every_step_is_the_same_run(plan_for, name):
    options = {"optimizer": torch.optim.Adam, "insecure_seed": 0, "max_physical_batch_size": 3}
    whole, optimizer, loader = classifier(plan_for(name), **options)
    saved = through_a_file([whole.state_dict(), optimizer.state_dict()])
    for batch in loader:
        train_step(whole, optimizer, batch)
    for _ in range(plan_for(name).steps):
        model, optimizer, loader = classifier(plan_for(name), **options)
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        while not optimizer.updated:
            train_step(model, optimizer, next(iter(loader)))
        saved = through_a_file([model.state_dict(), optimizer.state_dict()])
    assert np.array_equal(flat(model), flat(whole))


def test_a_checkpoint_between_physical_batches_redoes_the_step():
    plan = named_plan("fixed-correlated")
    model, optimizer, loader = noise_only(plan, max_physical_batch_size=2)
    noises, batches = observe(plan, model, optimizer, loader, until=2)
    model(next(iter(loader))[0]).mean().backward()
    optimizer.step()
    more_noises, more_batches = resumed(plan, optimizer.state_dict())
    check_run(plan, noises + more_noises, batches + more_batches)


def test_a_killed_process_resumes(tmp_path):
    command = [sys.executable, "-m", "support.processes", "until_killed", tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=TESTS, env=os.environ | ENVIRONMENT, text=True, **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        process.kill()
    assert process.returncode != 0
    for name in KILLED:
        plan, saved = named_plan(name), torch.load(tmp_path / f"{name}.pt")
        noises, batches = resumed(plan, saved["optimizer"])
        check_run(plan, [*saved["noises"].numpy(), *noises], saved["batches"] + batches)


def test_a_checkpoint_is_a_snapshot_and_replayed_steps_get_fresh_noise():
    plan = named_plan("fixed-correlated")
    model, optimizer, loader = noise_only(plan)
    noises, _ = observe(plan, model, optimizer, loader, until=3)
    checkpoint = optimizer.state_dict()
    first_time, second_time = observe(plan, model, optimizer, loader)[0], resumed(plan, checkpoint)[0]
    assert covariance_error(plan, noises + second_time) < TOLERATED
    fresh = plan.clip * plan.noise_multipliers[3] / plan.strategy()[3, 3]
    assert np.var(first_time[0] - second_time[0]) == pytest.approx(2 * fresh**2, rel=0.1)
    with pytest.raises(NoiseplanError, match="would spend more"):
        optimizer.load_state_dict(checkpoint)


@pytest.mark.parametrize("name", ["fixed", "poisson-correlated"])
def test_a_run_under_way_takes_its_own_checkpoint_and_no_other_runs(name):
    plan = named_plan(name)
    runs = [noise_only(plan, width=5, insecure_seed=seed) for seed in (0, 1)]
    for run in runs:
        observe(plan, *run, until=2)
    own, other = (optimizer for _, optimizer, _ in runs)
    own.load_state_dict(through_a_file(own.state_dict()))
    assert own.steps_taken == 2
    with pytest.raises(NoiseplanError, match="another run"):
        own.load_state_dict(other.state_dict())


def test_a_batch_drawn_before_loading_is_refused():
    plan = named_plan("fixed")
    model, optimizer, loader = classifier(plan)
    batch = next(iter(loader))
    optimizer.load_state_dict(classifier(plan)[1].state_dict())
    with pytest.raises(NoiseplanError, match="outdated iterator"):
        train_step(model, optimizer, batch)


@pytest.mark.parametrize(
    ("plan_options", "options", "match"),
    [
        ({"clip": 0.8}, {}, "another plan"),
        ({}, {"records": 19}, "dataset length"),
        ({}, {"width": 9}, "parameters"),
    ],
)
def test_another_runs_checkpoint_is_refused(plan_options, options, match):
    _, other, _ = noise_only(named_plan("poisson-correlated", **plan_options), **options)
    with pytest.raises(NoiseplanError, match=match):
        resumed(named_plan("poisson-correlated"), other.state_dict())


@pytest.mark.parametrize(
    ("edit", "match"),
    [
        (lambda state: state.pop("noiseplan"), "no position"),
        (lambda state: state.pop("param_groups"), "does not fit this optimizer"),
        (lambda state: state["noiseplan"].pop("noise_history"), "damaged"),
        (lambda state: state["noiseplan"].update(version=99), "Upgrade"),
        (lambda state: state["noiseplan"].update(steps_taken=-1), "damaged"),
        (lambda state: state["noiseplan"].update(steps_taken=10), "past the end"),
        (lambda state: state["noiseplan"].update(noise_history=torch.zeros(1, 5)), "history"),
        (lambda state: state["noiseplan"].update(noise_history=torch.zeros(2, 5).half()), "rounded"),
        (lambda state: state["noiseplan"]["assignment"].fill_(3), "groups"),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(edit, match):
    plan = named_plan("poisson-correlated")
    model, optimizer, loader = noise_only(plan, width=5)
    observe(plan, model, optimizer, loader, until=2)
    state = optimizer.state_dict()
    edit(state)
    _, optimizer, _ = noise_only(plan, width=5)
    with pytest.raises(NoiseplanError, match=match):
        optimizer.load_state_dict(resealed(state))
    assert optimizer.steps_taken == 0
    assert not optimizer.state_dict()["noiseplan"]["noise_history"].any()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_checkpoint_of_each_format_still_resumes(version):
    plan, saved = Plan.load(SAMPLES / "plan.json"), torch.load(SAMPLES / f"checkpoint-{version}.pt")
    assert saved["optimizer"]["noiseplan"]["version"] == version
    noises, batches = resumed(plan, saved["optimizer"], width=saved["noises"].shape[1])
    check_run(plan, [*saved["noises"].numpy(), *noises], saved["batches"] + batches)


@pytest.mark.parametrize(
    "edit",
    [
        lambda layers: layers.pop(),
        lambda layers: layers.reverse(),
        lambda layers: layers[0].pop("total"),
        lambda layers: layers[0].update(surprise=1.0),
        lambda layers: layers[0].update(probes=None),
        lambda layers: layers[1].update(probes=torch.eye(8)[None]),
        lambda layers: layers[0]["probes"].fill_(float("nan")),
        lambda layers: layers[1].update(weight=float("nan")),
        lambda layers: layers[1].update(weight=None),
        lambda layers: layers[1].update(variance=-1.0),
        lambda layers: layers[1].update(gain=1.0),
        lambda layers: layers[1].update(shrinks=torch.ones(1, 1, 99)),
        lambda layers: layers[1].update(directions=torch.tensor(1.0)),
        lambda layers: layers[1].update(total="text"),
    ],
)
def test_a_damaged_geometry_is_refused_and_changes_nothing(edit):
    model, optimizer, loader = classifier(plan := learning_plan("fixed"))
    train_step(model, optimizer, next(iter(loader)))
    state = optimizer.state_dict()
    edit(state["noiseplan"]["geometry"])
    _, optimizer, _ = classifier(plan)
    with pytest.raises(NoiseplanError, match="damaged"):
        optimizer.load_state_dict(resealed(state))
    assert optimizer.steps_taken == 0
    assert not optimizer.state_dict()["noiseplan"]["geometry"][1]["total"].any()


def test_a_checkpoint_saved_while_a_geometry_was_being_learned_still_resumes():
    plan, saved = Plan.load(SAMPLES / "geometry-plan.json"), torch.load(SAMPLES / "checkpoint-2-geometry.pt")
    assert plan.fingerprint == "792567528810941cbf83c8474f62eae84b34367782fa51d485893363b1bd6e56"
    model, optimizer, loader = classifier(plan)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    learned = saved["optimizer"]["noiseplan"]["geometry"]
    for kept, layer in zip(optimizer.state_dict()["noiseplan"]["geometry"], learned, strict=True):
        assert layer["total"].any()
        np.testing.assert_equal(*({name: np.asarray(x[name]) for name in layer} for x in (kept, layer)))
    assert len(loader) == 3
    for batch in loader:
        train_step(model, optimizer, batch)
    assert optimizer.steps_taken == plan.steps
    assert np.isfinite(flat(model)).all()


@pytest.mark.filterwarnings("ignore:This state is of step", "error:.*missing or out of date")
def test_a_saved_mark_and_statement_still_open(noiseplan_home):
    """The run of checkpoint-3.pt took a fifth step, and then wrote its statement."""
    shutil.copytree(SAMPLES / "home-1", noiseplan_home, dirs_exist_ok=True)
    optimizer = noise_only(Plan.load(SAMPLES / "plan.json"), width=2000)[1]
    optimizer.load_state_dict(torch.load(SAMPLES / "checkpoint-3.pt")["optimizer"])
    said = statement.load(SAMPLES / "statement-1.privacy.json")
    assert (said.steps_taken, said.epsilon) == (5, pytest.approx(optimizer.epsilon_spent(), rel=1e-3))
