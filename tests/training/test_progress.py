"""Every step that a run releases is counted, whichever checkpoint it goes on from."""

import copy
import io
import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import noiseplan as npl
from noiseplan.errors import NoiseplanError

from ..support.loops import SAMPLINGS, classifier, flat, named_plan, train_step
from ..support.plans import plan_of

STEP_RHO = 1 / (2 * 2.0**2)
PLAN = plan_of(npl.FixedOrder(batch_size=18, records=18), 8, sigma=2.0)
pytestmark = pytest.mark.filterwarnings("ignore:This state is of step")


def started(plan=PLAN, state=None, **options):
    run = classifier(plan, **options)
    if state:
        run[1].load_state_dict(state)
    return run


def take(run, steps=None):
    """Returns the state after so many more steps, as a file gives it back."""
    model, optimizer, loader = run
    for _, batch in zip(range(len(loader) if steps is None else steps), loader, strict=False):
        train_step(model, optimizer, batch)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def epsilon_of(steps):
    return npl.certify([2.0] * steps, PLAN.sampling, 1e-5).epsilon


def mark_in(home):
    [mark] = home.glob("runs/*/*.json")
    return mark


def test_steps_that_are_taken_again_are_charged_again(tmp_path):
    early = take(first := started(), 2)
    take(first)
    with pytest.warns(UserWarning, match=f"spends epsilon {epsilon_of(14):.4g}, where the plan says"):
        second = started(state=early)
    assert second[1].epsilon_spent() == pytest.approx(epsilon_of(8))
    later = take(second, 3)
    take(third := started(state=later))
    assert first[1].epsilon_spent() == third[1].epsilon_spent() == pytest.approx(epsilon_of(14))
    end = take(fourth := started(state=early))
    assert started(state=end)[1].epsilon_spent() == pytest.approx(epsilon_of(20))
    fourth[1].save_statement(tmp_path)
    said = json.loads((tmp_path / "privacy.json").read_text())
    assert (said["steps_taken"], said["steps_repeated"], said["rho"]) == (
        20,
        12,
        pytest.approx(20 * STEP_RHO),
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SAMPLINGS)
def test_going_on_from_the_latest_step_costs_nothing_and_says_nothing(name):
    plan, state = named_plan(name), None
    for steps in (0, 4, 0, 2, 3):
        state = take(run := started(plan, state), steps)
    assert run[1].epsilon_spent() == plan.epsilon


def test_two_runs_of_one_plan_under_one_seed_are_not_confused():
    take(started(insecure_seed=0), 1)
    early = take(started(insecure_seed=0), 2)
    take(first := started(insecure_seed=0), 3)
    take(first)
    take(run := started(state=early))
    assert run[1].epsilon_spent() == PLAN.epsilon


def test_a_run_that_is_never_saved_leaves_no_mark(noiseplan_home):
    take(started())
    assert not list(noiseplan_home.iterdir())


def test_with_no_mark_the_worst_is_assumed_until_the_user_says_otherwise(noiseplan_home):
    early = take(first := started(), 2)
    take(first, 1)
    mark_in(noiseplan_home).unlink()
    with pytest.warns(UserWarning, match="NOISEPLAN_HOME") as caught:
        later = take(run := started(state=early), 2)
    take(run)
    assert run[1].epsilon_spent() == pytest.approx(epsilon_of(14))
    stated = Path(re.search(r"number in (\S+),", str(caught[0].message))[1])
    for text in ("1", "9", "three", ""):
        stated.write_text(text)
        with pytest.raises(NoiseplanError, match="one whole number from 2 to 8"):
            started(state=later)
    stated.write_text("\ufeff3\r\n")
    assert run[1].epsilon_spent() == started(state=later)[1].epsilon_spent() == pytest.approx(epsilon_of(9))


@pytest.mark.filterwarnings("ignore:.*missing or out of date")
def test_a_mark_that_is_older_than_the_checkpoint_is_not_believed(noiseplan_home):
    take(first := started(), 1)
    stale = mark_in(noiseplan_home).read_bytes()
    state = take(first, 2)
    mark_in(noiseplan_home).write_bytes(stale)
    assert started(state=state)[1].epsilon_spent() == PLAN.epsilon


def test_no_damage_to_a_mark_lowers_the_total(noiseplan_home):
    early = take(first := started(), 2)
    take(first, 5)
    whole = (mark := mark_in(noiseplan_home)).read_bytes()
    flipped = (whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in range(len(whole)))
    optimizer = started()[1]
    for content in (b"", whole[:40], *flipped):
        mark.write_bytes(content)
        with pytest.raises(NoiseplanError, match="Restore it"):
            optimizer.load_state_dict(early)


@pytest.mark.parametrize("steps", [3, None], ids=["unfinished", "finished"])
def test_no_change_to_a_checkpoint_goes_unseen(steps):
    plan = named_plan("fixed-correlated")
    state, optimizer = take(started(plan), steps), started(plan)[1]
    for key, value in state["noiseplan"].items():
        changes = [value.roll(1)] if isinstance(value, torch.Tensor) else [not value]
        changes += [value ^ 1, value ^ 2, value ^ 8] if type(value) is int else []
        entries = [state["noiseplan"] | {key: change} for change in changes]
        for entry in [*entries, {k: v for k, v in state["noiseplan"].items() if k != key}]:
            with pytest.raises(NoiseplanError, match=r"damaged|Upgrade"):
                optimizer.load_state_dict(state | {"noiseplan": entry})
    assert optimizer.steps_taken == 0


def test_a_home_that_cannot_be_written_loses_no_run(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NOISEPLAN_HOME", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="progress is not recorded"):
        take(run := started(), 2)
    take(run)
    assert run[1].epsilon_spent() == PLAN.epsilon


def test_a_step_that_cannot_be_marked_is_not_released(noiseplan_home):
    take(run := started(), 7)
    before = flat(run[0])
    shutil.rmtree(noiseplan_home / "runs")
    (noiseplan_home / "runs").touch()
    with pytest.raises(NoiseplanError, match="Cannot write"):
        take(run, 1)
    assert (flat(run[0]) == before).all()
    (noiseplan_home / "runs").unlink()
    assert started(state=take(run, 0))[1].steps_taken == 7
    take(run)
    assert run[1].epsilon_spent() == PLAN.epsilon


def test_a_plan_that_a_checkpoint_needs_is_not_lost(tmp_path):
    PLAN.save(path := tmp_path / "plan.json")
    take(run := started(), 2)
    PLAN.save(path)
    with pytest.warns(UserWarning, match="unfinished run"):
        named_plan("any").save(path)
    [kept] = tmp_path.glob("plan-*.json")
    assert (npl.Plan.load(kept), npl.Plan.load(path)) == (PLAN, named_plan("any"))
    take(run)
    kept.replace(path)
    named_plan("any").save(path)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("scale_lr", [True, "advised", False])
@pytest.mark.parametrize("again", [True, False])
def test_the_factor_on_the_rate_comes_from_the_checkpoint(scale_lr, again):
    plan = named_plan("fixed", lr_scale=3.0, learning_rate=0.7)
    state = take(first := started(plan, scale_lr=scale_lr, insecure_seed=0), 2)
    second = started(plan, state, scale_lr=again, insecure_seed=0)
    second[0].load_state_dict(copy.deepcopy(first[0].state_dict()))
    take(first), take(second)
    assert flat(second[0]) == pytest.approx(flat(first[0]))
