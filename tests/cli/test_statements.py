"""`show FOLDER`, and the files that `design` may replace."""

import json
from pathlib import Path

import pytest

import noiseplan as npl

from ..support.loops import classifier, named_plan, train_step

TWO_STEPS = "import noiseplan as npl\nrecipe = npl.Linear([0, 1 / 3])\n"
TUNING = Path(__file__).parents[1] / "tuning" / "samples" / "tuning-1"


def saved_after(steps, folder, plan=None, **options):
    model, optimizer, loader = classifier(plan or named_plan("poisson"), **options)
    for _, batch in zip(range(steps), loader, strict=False):
        train_step(model, optimizer, batch)
    optimizer.save_statement(folder)
    return optimizer


def test_a_statement_gives_the_steps_really_taken(run):
    saved_after(4, "model/new")
    plan = named_plan("poisson")
    said = json.loads(run("show", "model/new", "--json")[1])
    assert said["epsilon"] == npl.certify(plan.noise_multipliers[:4], plan.sampling, 1e-5).epsilon
    assert (said["delta"], said["privacy_unit"], said["adjacency"]) == (1e-5, "record", "add-remove")
    status, out, _ = run("show", "model/new")
    assert status == 0
    assert all(words in out for words in ("at delta 1e-05, for each record", "4 taken, of 9", "Not covered"))
    assert run("show", "model/new/privacy.json")[1] == out
    assert "insecure_seed" not in out


def test_a_seed_is_named_and_a_rho_budget_has_no_epsilon(run):
    saved_after(0, "model", named_plan("any", budget=npl.Budget(rho=100)), insecure_seed=0)
    out = run("show", "model")[1]
    assert "insecure_seed" in out
    assert "rho 0 (zCDP)" in out


def test_a_folder_with_no_statement_or_an_edited_one_is_refused(run):
    Path("model").mkdir()
    status, _, error = run("show", "model")
    assert (status, "save_statement" in error) == (2, True)
    saved_after(4, "model")
    file = Path("model/privacy.json")
    file.write_text(file.read_text().replace('"steps_taken": 4', '"steps_taken": 3'))
    status, _, error = run("show", "model")
    assert (status, "checksum" in error, "privacy.json" in error) == (2, True, True)


def test_a_statement_never_replaces_a_users_file(tmp_path):
    (tmp_path / "privacy.json").write_text("{}")
    with pytest.raises(npl.NoiseplanError, match="would be lost"):
        saved_after(0, tmp_path)
    assert (tmp_path / "privacy.json").read_text() == "{}"


def test_a_tunings_folder_shows_its_whole_total_and_is_left_as_it_was(run):
    before = sorted(TUNING.iterdir())
    said = json.loads(run("show", TUNING, "--json")[1])
    assert (said["rho"], said["trials_started"], said["trials_finished"]) == (pytest.approx(20), 2, 1)
    assert "rho 20 (zCDP)" in run("show", TUNING)[1]
    assert sorted(TUNING.iterdir()) == before


def test_design_loses_no_file(run):
    Path("train.py").write_text(TWO_STEPS)
    Path("plan.json").write_text('{"my": "notes"}')
    status, _, error = run("design", "train.py:recipe", "--rho", 1)
    assert (status, "would be lost" in error, Path("plan.json").read_text()) == (2, True, '{"my": "notes"}')

    (earlier := named_plan("any")).save("plan.json")
    assert run("design", "train.py:recipe", "--rho", 1)[0] == 0
    [kept] = Path().glob("plan-*.json")
    assert (npl.Plan.load(kept), npl.Plan.load("plan.json").steps) == (earlier, 2)

    kept.replace("plan.json")
    saved_after(1, "model", earlier).state_dict()
    status, _, error = run("design", "train.py:recipe", "--rho", 1)
    assert (status, "unfinished run" in error, npl.Plan.load("plan.json")) == (2, True, earlier)
    assert [npl.Plan.load(new).steps for new in Path().glob("plan-*.json")] == [2]
