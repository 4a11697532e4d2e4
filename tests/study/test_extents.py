"""Plans that differ in steps and batch size."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, StepLR
from torch.utils.data import TensorDataset

import noiseplan as npl
from noiseplan.cli.study import print_study
from noiseplan.descriptions.problem import Extent, problem_of
from noiseplan.simulate.simulation import Simulation
from noiseplan.study.extents import attribution
from noiseplan.study.verdict import finding

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BUDGET, QUICK = npl.Budget(rho=1), {"repeats": 2, "perturb": False, "tune_rate": False}


@pytest.fixture
def no_baselines(monkeypatch):
    """Training on the public data alone is most of the cost of so small a study."""
    monkeypatch.setattr("noiseplan.study.baselines.measure", lambda *arguments: ())


def batches(size):
    return npl.FixedOrder(batch_size=size, records=64)


def mean(study, method, scenario="as designed"):
    wanted = scenario, method, "uniform", "loss"
    return next(
        row.mean for row in study.rows if (row.scenario, row.method, row.against, row.measure) == wanted
    )


def test_a_stretched_schedule_is_the_one_written_for_that_length(make_recipe):
    def rates(recipe, *extent):
        problem = problem_of(recipe)
        return (problem.resized(Extent(*extent)) if extent else problem).unsimulated.rates()

    short, long = (make_recipe(steps=n, scheduler=partial(CosineAnnealingLR, T_max=n)) for n in (40, 100))
    assert rates(short, 100, short.sampling) == pytest.approx(rates(long), abs=5e-4)
    assert rates(long, 40, long.sampling) == pytest.approx(rates(short), abs=5e-4)
    settings = {"steps": None, "epochs": 2, "sampling": batches(8), "scheduler_interval": "epoch"}
    by_epoch = make_recipe(scheduler=partial(StepLR, step_size=1), **settings)
    assert rates(by_epoch, 8, batches(32)) == pytest.approx(np.repeat([0.2, 0.02], 4))


def test_a_plan_scores_as_in_a_study_of_its_own_length(make_recipe, capsys, tmp_path, no_baselines):
    recipe = make_recipe(steps=1, sampling=batches(8), records=400)
    other = replace(recipe, steps=8, sampling=batches(32))
    plan = npl.design(other, BUDGET, "uniform")
    timed = npl.Plan(
        plan.noise_multipliers * np.linspace(1.001, 1.002, 8),
        **{name: getattr(plan, name) for name in ("sampling", "budget", "clip", "notes")},
    )
    mixed, own = (npl.compare(each, BUDGET, plans={"longer": timed}, **QUICK) for each in (recipe, other))
    rival = "uniform at 8 steps of 32"
    assert list(mixed.plans) == ["uniform", rival, "longer"]
    assert mean(mixed, "longer") == pytest.approx(mean(own, "longer"))
    assert mean(mixed, rival) == pytest.approx(own.rows[1].against_mean)
    assert "It takes 8 steps of 32, and the baseline 1 step of 8." in mixed.verdict
    assert ("Both have uniform noise" in mixed.verdict) == (mixed.best == rival)
    [owed] = attribution("longer", mixed.plans, {Extent(8, batches(32)): rival}, mixed.rows)
    assert f"at its own length, its {finding(own.rows[0])}" in owed
    print_study(mixed)
    mixed.save(tmp_path / "report.html")
    assert "Length" in capsys.readouterr().out
    assert "<td>8 steps of 32</td>" in (tmp_path / "report.html").read_text()


def test_every_scenario_simulates_the_same_share_of_each_batch(make_recipe, monkeypatch):
    seen, run = set(), Simulation._run

    def noting(self, candidates, jobs):
        assert {len(each.noise.multipliers) for each in candidates} == {self.steps}
        seen.add((self.steps, self.training.batch_size, self.training.design_batch))
        return run(self, candidates, jobs)

    monkeypatch.setattr(Simulation, "_run", noting)
    recipe = make_recipe(nn.Linear(5, 3).double(), steps=3, sampling=batches(16), records=40)
    plans = {"wide": npl.design(replace(recipe, steps=2, sampling=batches(64)), BUDGET, "uniform")}
    settings = {"repeats": 2, "perturb": False, "options": npl.Options(batch_size=4)}
    study = npl.compare(recipe, BUDGET, plans=plans, transfer={"same": recipe}, **settings)
    assert list(study.plans) == list(study.lr_scales) == ["uniform", "wide"]
    assert seen == {(3, 16, 4), (2, 64, 16)}
    assert mean(study, "wide", "same") == mean(study, "wide")


def test_federated_plans_may_differ_in_rounds_and_cohort(no_baselines):
    model, features = nn.Linear(2, 1), torch.randn(12, 4, 2)
    local, server = (torch.optim.SGD(model.parameters(), rate) for rate in (0.1, 1.0))
    task = npl.Federated(
        model,
        nn.MSELoss(),
        local_optimizer=local,
        server_optimizer=server,
        public_clients=[TensorDataset(each, each[:, :1]) for each in features],
        rounds=1,
        clip=1.0,
        sampling=batches(2),
    )
    other = replace(task, rounds=2, sampling=batches(4))
    plans = {"longer": npl.design(other, BUDGET, "uniform")}
    mixed, own = (npl.compare(each, BUDGET, plans=plans, **QUICK) for each in (task, other))
    assert mean(mixed, "longer") == pytest.approx(mean(own, "longer"))


def test_plans_that_cannot_be_compared_are_refused(make_recipe):
    recipe = make_recipe(sampling=batches(16))

    def designed(**changes):
        return npl.design(replace(recipe, **changes), BUDGET, "uniform")

    shorter = designed(steps=3)
    taken = npl.Plan([9.0] * 3, sampling=batches(16), budget=BUDGET, clip=0.7, notes=shorter.notes)
    for arguments, message in [
        ({"plans": {"a": designed(sampling=npl.AnyBatches(batch_size=16))}}, "only the batch size"),
        (
            {"plans": {"a": designed(sampling=npl.FixedOrder(batch_size=16, records=65))}},
            "only the batch size",
        ),
        ({"plans": {"a": shorter}, "objective": "tracking"}, "another noiseless run"),
        ({"plans": {"uniform at 3 steps of 16": taken}}, "study's own"),
        ({"model": npl.Linear([0, 1]), "plans": {"a": npl.design(npl.Linear([0]), BUDGET)}}, "has steps 1"),
    ]:
        with pytest.raises(npl.NoiseplanError, match=message):
            npl.compare(**{"model": recipe, "budget": BUDGET} | arguments)
