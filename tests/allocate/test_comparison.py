"""The comparison's rates and geometries, and the few runs that it takes for a costly model."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import noiseplan as npl
from noiseplan.allocate.response import Candidate, Noise, Paths
from noiseplan.allocate.selection.advice import Advice
from noiseplan.allocate.selection.comparison import Comparison
from noiseplan.errors import DivergenceError
from noiseplan.geometry.rule import GeometryRule, Whitenable
from noiseplan.privacy.strategy import Strategy
from noiseplan.progress import Meter
from noiseplan.simulate.simulation import Simulation

UNIFORM = Noise(np.ones(8))
PROMISING = Candidate(Noise(np.ones(8), Strategy.toeplitz([1, 0.5], 8)), "correlated", 0.5)
DOUBTFUL = replace(PROMISING, predicted=0.97)


def geometry(noise):
    return GeometryRule().choose([Whitenable("layer", 4)], noise.multipliers, 10_000)


def choose(
    error, proposal=PROMISING, headroom=1.5, geometry_for=lambda _: None, scatter=1e-4, may_decline=True
):
    """`error` takes whether the noise has bands, the speed of learning, and whether it has a geometry."""

    class Scripted:
        measure = "loss"

        def errors(self, candidates, paths, selecting=False):
            found = []
            for each in candidates:
                banded, shaped = each.noise.bands > 1, each.settings.geometry
                level = error(banded, each.settings.lr_scale / (4 if banded else 1), bool(shaped))
                is_plan = selecting and bool(banded or shaped)
                found.append(
                    np.full((paths.draws, 1, 10), level) + is_plan * scatter * np.linspace(-1, 1, 10)
                )
            return np.array(found)

    def advise(noise):
        return Advice(4 * headroom, slowdown=4)

    comparison = Comparison(
        Scripted(), UNIFORM, Paths(0, 1), Paths(1, 1, 4), may_decline, advise, geometry_for, is_frugal=True
    )
    if proposal is DOUBTFUL:
        return comparison.choose([proposal])
    return comparison.choose([], proposal.at_rate(4 * headroom).in_geometry(geometry_for(proposal.noise)))


@pytest.mark.parametrize("proposal", [PROMISING, DOUBTFUL])
def test_a_plan_that_wins_at_its_advised_rate_keeps_it(proposal):
    choice = choose(lambda banded, speed, shaped: 0.8 + speed / 100 if banded else 1, proposal)
    assert (choice.method, choice.settings.lr_scale) == ("correlated", 6)
    assert choice.gain.estimate == pytest.approx(0.185)


@pytest.mark.parametrize(("headroom", "best"), [(1.5, 1), (1, 2)])
def test_a_plan_that_loses_at_its_advised_rate_tries_the_other_speed(headroom, best):
    choice = choose(lambda banded, speed, _: 1 - banded / 10 + np.log(speed / best) ** 2, headroom=headroom)
    assert (choice.settings.lr_scale, choice.gain.estimate) == (4 * best, pytest.approx(0.1))


@pytest.mark.parametrize("headroom", [1, 1.5])
def test_a_gain_that_speed_gives_uniform_noise_too_is_not_the_plans(headroom):
    choice = choose(lambda banded, speed, shaped: 1 / speed, headroom=headroom)
    assert choice.gain is None
    assert choice.verdict.startswith("No clear gain")


@pytest.mark.parametrize("error", [1.1, np.inf])
def test_a_simulation_overrules_the_closed_form_when_the_plan_does_harm(error):
    assert choose(lambda banded, speed, shaped: error if banded else 1).noise is UNIFORM


def test_an_unclear_result_leaves_the_closed_forms_choice_and_claims_no_gain():
    def error(banded, speed, shaped):
        return 1 - banded / 100

    kept = choose(error, scatter=0.2)
    assert (kept.method, kept.gain) == ("correlated", None)
    assert "This is the plan chosen when nothing is simulated" in kept.verdict
    assert choose(error, DOUBTFUL, scatter=0.2).noise is UNIFORM
    assert choose(error, scatter=0.2, may_decline=False).verdict.startswith("No clear gain")


@pytest.mark.parametrize(("scatter", "method"), [(0.001, "uniform"), (0.2, "correlated")])
def test_only_a_clear_loss_overrules_the_plan_that_no_data_would_give(scatter, method):
    choice = choose(lambda banded, speed, shaped: 1 + banded / 50, geometry_for=geometry, scatter=scatter)
    assert (choice.method, bool(choice.settings.geometry)) == (method, method == "correlated")


def test_a_geometry_that_does_harm_is_dropped_and_the_bands_stay():
    choice = choose(lambda banded, speed, shaped: 1 - banded / 10 + shaped / 5, geometry_for=geometry)
    assert (choice.method, choice.settings.geometry) == ("correlated", None)
    assert choice.gain.estimate == pytest.approx(0.1)


def test_uniform_noise_gets_the_geometry_when_bands_hide_it():
    choice = choose(
        lambda banded, speed, shaped: 0.8 if shaped else 1,
        geometry_for=lambda noise: geometry(noise) if noise.bands == 1 else None,
    )
    assert choice.noise is UNIFORM
    assert choice.settings.geometry


class TestACostlyRecipe:
    BUDGET, SAMPLING = npl.Budget(epsilon=2, delta=1e-5), npl.FixedOrder(batch_size=50, records=200)

    @pytest.fixture(autouse=True)
    def work(self, monkeypatch):
        """Makes every recipe costly, and notes the runs that were announced and made, and the sweeps."""
        work = {"runs": 0, "sweeps": 0}
        propagation = Simulation.propagation

        def sweep(*arguments):
            work["sweeps"] += 1
            return propagation(*arguments)

        monkeypatch.setattr("noiseplan.descriptions.recipe.RUN_WORK", 0)
        monkeypatch.setattr(Simulation, "propagation", sweep)
        monkeypatch.setattr(Meter, "advance", lambda _, runs: work.update(runs=work["runs"] + runs))
        monkeypatch.setattr(Meter, "expect", lambda _, listed: work.update(announced=listed[0][0]))
        return work

    def test_takes_few_runs_and_no_derivative(self, make_recipe, work):
        plan = npl.design(make_recipe(sampling=self.SAMPLING), self.BUDGET)
        assert 5 <= round(work["runs"]) <= work["announced"] == 18
        assert (work["sweeps"], plan.notes.evidence) == (0, "public-data")

    def test_runs_on_the_paths_that_are_asked_for(self, make_recipe, work):
        npl.design(make_recipe(sampling=self.SAMPLING, steps=4), self.BUDGET, options=npl.Options(paths=4))
        assert (work["sweeps"], round(work["runs"]) >= 4 * 5) == (0, True)

    def test_is_measured_for_the_tracking_objective(self, make_recipe, work):
        npl.design(make_recipe(sampling=self.SAMPLING, steps=4), self.BUDGET, objective="tracking")
        assert work["sweeps"] == 1

    def test_is_measured_where_timing_is_all_that_a_plan_can_change(self, make_recipe, work):
        npl.design(make_recipe(steps=4), npl.Budget(rho=5))
        assert work["sweeps"] == 1

    def test_that_diverges_is_still_refused(self, make_recipe):
        def explosive(model):
            return torch.optim.SGD(model.parameters(), 1.0, weight_decay=10)

        with pytest.raises(DivergenceError, match="even without noise"):
            npl.design(make_recipe(optimizer=explosive, sampling=self.SAMPLING), self.BUDGET)
