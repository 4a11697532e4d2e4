import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import noiseplan as npl
from noiseplan.advice.learning_rate import at_tested_rate
from noiseplan.simulate.simulation import Simulation
from noiseplan.simulate.team import Team
from noiseplan.study import comparison
from noiseplan.study.measuring.cache import Cache

BUDGET = npl.Budget(rho=1)
TWO_STEPS = npl.Linear([0, 1 / 3])
FEW_PATHS = npl.Options(paths=2)
QUICK = {"repeats": 2, "perturb": False, "tune_rate": False}


def row(study, **wanted):
    wanted = {"scenario": "as designed", "against": "uniform"} | wanted
    [found] = [row for row in study.rows if all(getattr(row, key) == value for key, value in wanted.items())]
    return found


@pytest.fixture
def runs(monkeypatch):
    """The sequences of batches and noise that were simulated."""
    seen, run = [], Simulation._run
    monkeypatch.setattr(
        Simulation, "_run", lambda self, noises, jobs: seen.append(jobs[0][1].draw) or run(self, noises, jobs)
    )
    return seen


def test_the_two_step_example_is_exact_and_a_third_worse_where_nothing_decays():
    study = npl.compare(
        TWO_STEPS, BUDGET, ["linearized", "learning-rate"], transfer={"flat": npl.Linear([0, 1])}
    )
    home, away = (row(study, scenario=name, method="linearized") for name in ("as designed", "flat"))
    assert (home.mean, home.against_mean, home.low, home.high) == pytest.approx((8 / 9, 10 / 9, 0.2, 0.2))
    assert (away.mean, away.against_mean) == pytest.approx((8 / 3, 2))
    assert row(study, scenario="flat", method="recomputed linearized").mean == pytest.approx(2)
    assert (study.best, row(study, method="learning-rate").outcome) == ("linearized", "as good")
    assert study.warnings == (
        'Under "flat", linearized loses to uniform noise: its exact error is 33.3% higher.',
    )
    assert study.survival[0] / study.survival[1] == pytest.approx(1 / 9)


def test_simulated_intervals_hold_the_closed_form(make_recipe):
    """With no gradient, weight decay alone shrinks noise: by 0.7 a step."""
    model = nn.Linear(5, 3, bias=False).double()
    recipe = make_recipe(
        model,
        lambda model: torch.optim.SGD(model.parameters(), 0.3, weight_decay=1),
        loss=nn.MSELoss(),
        public_data=TensorDataset(torch.zeros(40, 5).double(), torch.ones(40, 3).double()),
    )
    study = npl.compare(recipe, BUDGET, ["decay"], "tracking", repeats=10, perturb=False)
    weights = 0.7 ** np.arange(12)
    found = row(study, method="decay", measure="tracking")
    assert found.low < 1 - weights.sum() ** 2 / (12 * (weights**2).sum()) < found.high < found.low + 0.12
    assert (study.best, study.propagation.holds) == ("decay", True)
    assert {row.measure for row in study.rows} == {"tracking", "loss"}


@pytest.mark.parametrize("rate", [0.004, 8.0])
def test_a_better_learning_rate_alone_does_not_beat_uniform_noise(make_recipe, rate):
    recipe = make_recipe(optimizer=lambda model: torch.optim.SGD(model.parameters(), rate), records=600)
    uniform = npl.design(recipe, BUDGET, "uniform")
    advised = npl.Plan(
        uniform.noise_multipliers * 1.0001,
        **{name: getattr(uniform, name) for name in ("sampling", "budget", "clip", "notes")},
        lr_scale=0.25 / rate,
    )
    study = npl.compare(recipe, BUDGET, plans={"advised": advised}, repeats=3, perturb=False)
    assert study.best == "uniform"
    assert study.lr_scales["uniform"] == study.lr_scales["advised"] == row(study, measure="loss").lr_scale
    assert 0.1 < rate * study.lr_scales["uniform"] < 2


def test_plans_are_those_of_design_and_are_evaluated_on_other_randomness(make_recipe, runs, monkeypatch):
    recipe = make_recipe(sampling=npl.FixedOrder(batch_size=16, records=64))
    weights, state = recipe.model[0].weight.clone(), torch.get_rng_state()
    stages = {}
    for stage in ("rates", "measure"):

        def noting(*arguments, stage=stage, real=getattr(comparison.Measurer, stage)):  # noqa: B008
            before = len(runs)
            result = real(*arguments)
            stages[stage] = set(runs[before:])
            return result

        monkeypatch.setattr(comparison.Measurer, stage, noting)
    study = npl.compare(recipe, BUDGET, seed=3, repeats=3, perturb=False, options=FEW_PATHS)
    assert torch.equal(weights, recipe.model[0].weight)
    assert torch.equal(state, torch.get_rng_state())
    runs.clear()
    assert (
        study.plans["auto"].fingerprint == npl.design(recipe, BUDGET, seed=3, options=FEW_PATHS).fingerprint
    )
    assert (len(stages["rates"]), len(stages["measure"])) == (1, 3)
    assert len(set(runs) | stages["rates"] | stages["measure"]) == len(set(runs)) + 4


def test_saved_cells_are_reused_only_by_the_study_that_made_them(make_recipe, runs, tmp_path):
    def study(recipe=None, budget=BUDGET, **changes):
        runs.clear()
        return npl.compare(
            recipe or make_recipe(steps=4), budget, ["linearized"], folder=tmp_path, **QUICK | changes
        )

    first = study()
    assert (study().rows, runs) == (first.rows, [])
    study(repeats=3)
    assert len(set(runs)) == 1
    for pattern in ("runs-*", "*.plan.json", "propagation-*"):
        for path in tmp_path.glob(pattern):
            path.write_text(path.read_text().replace("1", "2"))
    assert [row.gain for row in study().rows] == [row.gain for row in first.rows]
    for changes in (
        {"recipe": make_recipe(steps=4, smooth_clip=True)},
        {"budget": npl.Budget(rho=2)},
        {"seed": 1},
        {"floor": 0.24},
        {"objective": "tracking"},
        {"options": npl.Options(batch_size=8)},
    ):
        assert row(study(**changes), measure="loss").mean != row(first, measure="loss").mean


def test_swapped_cells_and_plans_are_computed_again_and_no_file_is_lost(make_recipe, tmp_path):
    def study():
        found = npl.compare(make_recipe(steps=4), BUDGET, ["linearized"], folder=tmp_path, **QUICK)
        return found.plans, [(row.mean, row.against_mean, row.low) for row in found.rows]

    def contents():
        return {path.read_bytes() for path in tmp_path.iterdir()}

    first = study()
    for pattern in ("*.plan.json", "runs-*.json", "plan-" + "?" * 32 + ".json"):
        paths = sorted(tmp_path.glob(pattern))
        texts = [path.read_bytes() for path in paths]
        assert len(set(texts)) > 1
        for path, text in zip(paths, texts[1:] + texts[:1], strict=True):
            path.write_bytes(text)
        assert study() == first
    for path in tmp_path.glob("*.json"):
        path.write_text(f"My notes on {path.name}")
    own = contents()
    assert study() == first
    assert own < contents()


def test_a_cell_keeps_the_figures_of_a_run_that_diverged(tmp_path):
    cache = Cache(tmp_path, Team())
    cache.together("cell", lambda: {"loss": [math.inf, math.nan, 1.0]})
    assert repr(cache.together("cell", pytest.fail)) == "{'loss': [inf, nan, 1.0]}"


@pytest.mark.filterwarnings("ignore:The recipe's learning rate")
@pytest.mark.parametrize("tune_rate", [True, False])
def test_a_studys_plans_carry_the_rate_that_they_ran_at(make_recipe, tune_rate):
    recipe = make_recipe(
        optimizer=lambda model: torch.optim.Adam(model.parameters(), 1e-3),
        sampling=npl.FixedOrder(batch_size=16, records=192),
    )
    designed = npl.design(replace(recipe, public_data=None), BUDGET, "correlated")
    assert "Train at" in designed.notes.verdict
    study = npl.compare(recipe, BUDGET, plans={"own": designed}, **QUICK | {"tune_rate": tune_rate})
    tested, ran = study.plans["own"], row(study, measure="loss")
    assert designed.lr_scale != tested.lr_scale == ran.lr_scale == study.lr_scales["own"]
    assert study.plans["uniform"].lr_scale == ran.against_lr_scale
    assert (tested.fingerprint, tested.learning_rate) == (designed.fingerprint, designed.learning_rate)
    for plan in (tested, at_tested_rate(tested, 7, 1e-3)):
        told = [f"{plan.lr_scale:g}"] * (plan.lr_scale != 1)
        assert re.findall(r"Train at (\S+)", plan.notes.verdict) == told
        assert plan.notes.verdict.count("A study") == 1
        assert '"advised"' not in plan.notes.verdict


def test_an_advised_rate_that_the_search_left_is_withdrawn(make_recipe):
    plan = replace(npl.design(make_recipe(), BUDGET, "uniform"), learning_rate=0.2)
    assert [at_tested_rate(plan, scale, 0.2).learning_rate for scale in (1, 2)] == [0.2, None]


@pytest.mark.filterwarnings("ignore:The recipe's learning rate")
def test_the_report_of_a_design_is_of_the_plan_as_it_was_saved(make_recipe):
    recipe = make_recipe(optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.004), steps=4)
    plan = npl.design(recipe, BUDGET, "uniform")
    study = comparison.examine(recipe, plan, 1.0, None, npl.Options(), progress=False)
    assert study.plans["the designed plan"] is plan
    assert f"lr_scale 1, and was tested at {study.lr_scales['the designed plan']:g}." in study.warnings[-1]


def test_private_data_changes_no_plan_and_marks_every_output(make_recipe, tmp_path):
    features = torch.randn(200, 5, dtype=torch.float64)
    private = TensorDataset(features, features[:, :3].argmin(1))
    public, marked = (
        npl.compare(make_recipe(steps=4), BUDGET, ["linearized"], **QUICK | extra)
        for extra in ({}, {"private_data": private, "folder": tmp_path / "cells"})
    )
    assert (public.plans, public.verdict) == (marked.plans, marked.verdict)
    assert (public.outside_certificate, marked.outside_certificate) == (False, True)
    assert {(row.scenario, row.outside_certificate) for row in marked.rows} == {
        ("as designed", False),
        ("private data", True),
    }
    assert row(marked, scenario="private data", measure="loss").mean != row(marked, measure="loss").mean
    assert [path.name[20:24] for path in (tmp_path / "cells").glob("outside-certificate-*")] == ["runs"] * 2
    for suffix, mark in (("html", "Outside the cert"), ("json", "Outside the cert"), ("csv", ",True")):
        for study in (public, marked):
            study.save(tmp_path / f"report.{suffix}")
            assert (mark in (tmp_path / f"report.{suffix}").read_text()) == (study is marked)
    assert "Outside the certificate" in repr(marked)


def test_a_transfer_model_that_diverges_is_reported(make_recipe, tmp_path):
    wild = make_recipe(optimizer=lambda model: torch.optim.SGD(model.parameters(), 1e30, weight_decay=1))
    study = npl.compare(make_recipe(), BUDGET, ["linearized"], transfer={"wild": wild}, **QUICK)
    assert {row.outcome for row in study.rows if row.scenario == "wild"} == {"diverged"}
    assert "no linearized plan could be recomputed" in study.warnings[-1]
    for name in ("report.json", "report.html"):
        study.save(tmp_path / name)
        assert "diverged" in (tmp_path / name).read_text()


def test_a_robust_plans_report_leaves_out_a_model_that_it_is_not_certified_for(make_recipe):
    models = [npl.Linear([0] * 12), npl.Linear([1] * 12), make_recipe(public_data=None)]
    plan = npl.design(models[:2], BUDGET)
    study = comparison.examine(models, plan, 1.0, None, npl.Options(), progress=False)
    assert {row.scenario for row in study.rows} == {"as designed", "model 2"}
    assert study.warnings[-1].startswith("Model 3 is left out")


def test_bad_requests_are_refused_before_any_run(make_recipe, runs, tmp_path):
    recipe = make_recipe()
    spoilt = make_recipe().public_data
    spoilt.tensors[0][7, 0] = torch.nan
    (tmp_path / "file").touch()
    other_budget = npl.design(recipe, npl.Budget(rho=2), "uniform")
    for arguments, message in [
        ({"model": make_recipe(public_data=None)}, "no public data"),
        ({"model": [recipe, recipe]}, "one model"),
        ({"budget": 2}, "budget must be"),
        ({"methods": "auto"}, "list of names"),
        ({"methods": ["auto", "best"]}, "methods must be one of .*'best'"),
        ({"methods": ["uniform"]}, "beside uniform"),
        ({"methods": ["auto", "correlated"]}, "separation"),
        ({"options": npl.Options(bands=2), "methods": ["linearized", "auto"]}, "separation"),
        ({"objective": "accuracy"}, "objective must be"),
        ({"repeats": 1}, "repeats"),
        ({"plans": {"old": other_budget}}, "one certificate"),
        ({"plans": {"uniform": other_budget}}, "study's own"),
        ({"plans": {"a": "plan.json"}}, "dict of Plans"),
        ({"transfer": [recipe]}, "must be a dict"),
        ({"transfer": {"a\nb": recipe}}, "one line"),
        ({"transfer": {"label noise": recipe}}, "study's own"),
        ({"transfer": {"longer": make_recipe(steps=13)}}, "certified for 12"),
        ({"transfer": {"blind": make_recipe(public_data=None)}}, "'blind'.*no public data"),
        ({"transfer": {"spoilt": make_recipe(public_data=spoilt)}}, "'spoilt'.*record 7"),
        ({"private_data": spoilt}, "private_data.*record 7"),
        ({"private_data": 3}, "private_data must have"),
        ({"model": TWO_STEPS, "private_data": spoilt}, "no records"),
        ({"folder": tmp_path / "file"}, "Cannot write in"),
    ]:
        with pytest.raises(npl.NoiseplanError, match=message):
            npl.compare(**{"model": recipe, "budget": BUDGET} | arguments)
    assert not runs
