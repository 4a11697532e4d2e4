"""Several runs under one certificate, against closed forms and two other accountants."""

import itertools
import json
import math
import pickle
import warnings
from collections import Counter
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, ZCDpEvent, get_epsilon_gaussian
from dp_accounting.pld import PLDAccountant
from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism
from dp_accounting.rdp import RdpAccountant
from opacus.accountants import PRVAccountant
from scipy.special import log_ndtr, ndtr

from noiseplan import (
    AnyBatches,
    Budget,
    FixedOrder,
    Linear,
    NoiseplanError,
    Plan,
    Poisson,
    certify,
    compose,
    design,
)
from noiseplan.privacy.accounting.levels import make_levels
from noiseplan.privacy.accounting.pld import _fit, _Sum, pld_curve, pld_epsilons
from noiseplan.privacy.calibration import calibrate, spends_the_rest
from noiseplan.privacy.notes import DesignNotes
from noiseplan.privacy.strategy import Strategy

SAMPLES = Path(__file__).parent / "samples"
DELTA = 1e-5
POISSON, FIXED = Poisson(batch_size=50, records=1000), FixedOrder(batch_size=10, records=40)
ANY = AnyBatches(batch_size=10)
NOTES = DesignNotes(
    method="uniform", requested="uniform", objective="loss", floor=0, seed=0, evidence="none", verdict=""
)
# Group 0 has one loud step and group 1 many quiet ones, so which is worse depends on delta.
CROSSING = [0.9, 1.22] + [50, 1.22] * 12


def plan_of(sigmas, sampling, bands=1, budget=None, selection_rho=0.0, **rest):
    budget = budget or Budget(epsilon=100, delta=DELTA, selection_rho=selection_rho)
    correlation = Strategy.toeplitz(np.ones(bands), len(sigmas))
    return Plan(
        sigmas, sampling=sampling, budget=budget, clip=1, notes=NOTES, correlation=correlation, **rest
    )


def peer_epsilon(plans, delta):
    """dp-accounting on every way to put a record in one group of each plan."""

    def groups(plan):
        period, rate = plan.sampling.period(plan.bands), plan.sampling.group_rate(plan.bands)
        for sigmas in {tuple(plan.noise_multipliers[first::period]) for first in range(period)}:
            yield joined(
                from_gaussian_mechanism(sigma, 1, True, 2e-3, sampling_prob=rate).self_compose(count)
                for sigma, count in Counter(sigmas).items()
            )

    def joined(parts):
        return reduce(lambda a, b: a.compose(b), parts)

    return max(joined(each).get_epsilon_for_delta(delta) for each in itertools.product(*map(groups, plans)))


def test_gaussian_runs_add_their_worst_charges():
    first, second = plan_of([2, 4, 4, 4, 2], FIXED, 3), plan_of([4, 1, 4], replace(FIXED, records=20))
    total = compose([first, second, first])
    assert (total.rho, total.bound, total.adjacency, total.delta) == (1.0, "gaussian", "zero-out", DELTA)
    assert total.epsilon == pytest.approx(get_epsilon_gaussian(1 / math.sqrt(2), DELTA), rel=1e-8)
    assert any("different numbers of records" in each and "own data" in each for each in total.assumptions)


def test_rho_budgets_compose_with_or_without_a_delta():
    plan = plan_of([2.0], FIXED, budget=Budget(rho=1, selection_rho=0.25))
    total = compose([plan, plan])
    assert (total.rho, total.epsilon, total.bound) == (0.75, None, "zcdp")
    renyi = RdpAccountant().compose(ZCDpEvent(0.75)).get_epsilon(DELTA)
    assert get_epsilon_gaussian(1 / math.sqrt(1.5), DELTA) < compose([plan, plan], DELTA).epsilon < renyi


@pytest.mark.parametrize(
    ("runs", "delta"),
    [
        (
            [
                ([1.5] * 60, POISSON),
                ([1.2] * 20 + [2] * 20, POISSON),
                ([3] * 9, replace(POISSON, records=200)),
            ],
            1e-5,
        ),
        ([(CROSSING, POISSON, 2), ([2, 3, 2.5] * 20, POISSON, 3)], 1e-3),
        ([(CROSSING, POISSON, 2)] * 3, 1e-6),
        ([([5] * 9, FIXED, 2), ([2] * 41, POISSON, 4)], 1e-9),
    ],
    ids=["rates", "bands", "crossing", "fixed-order"],
)
def test_it_is_tight_against_dp_accounting(runs, delta):
    plans = [plan_of(*run) for run in runs]
    total, truth = compose(plans, delta), peer_epsilon(plans, delta)
    assert 0.999 * truth <= total.epsilon <= 1.01 * truth
    assert total.rho is None
    assert compose(plans[::-1], delta).epsilon == total.epsilon


def test_it_lies_inside_the_bounds_of_opacus():
    peer = PRVAccountant()
    peer.history = [(1.5, 0.05, 60), (3.0, 0.25, 9)]
    plans = [plan_of([1.5] * 60, POISSON), plan_of([3] * 9, replace(POISSON, records=200))]
    upper = peer.get_epsilon(DELTA, eps_error=0.02)
    assert upper - 0.041 <= compose(plans).epsilon <= upper


@pytest.mark.parametrize("seed", range(12))
def test_runs_with_groups_against_the_closed_form(seed):
    """At rate 1 the worst groups are known, however far below round-off delta is."""
    rng = np.random.default_rng(seed)
    runs = [rng.uniform(0.5, 1, rng.integers(1, (5, 30))) for _ in range(rng.integers(2, 6))]
    total, delta = 10 ** rng.uniform(-2, 1.3), 10.0 ** -rng.integers(3, 30)
    scale = total / math.sqrt(sum((mus**2).sum(axis=1).max() for mus in runs))
    stages = [(make_levels(scale * mus, 0.015), 1.0) for mus in runs]
    truth = get_epsilon_gaussian(1 / total, delta)
    assert truth <= max(pld_epsilons(stages, delta, 0.0, truth, 1e-3, math.inf)) <= 1.006 * truth
    for guess in (truth / 30, truth, truth * 30):
        assert truth <= max(pld_epsilons(stages, delta, 0.0, guess, 0.1, math.inf))
        epsilons, deltas = pld_curve(stages, delta, 0.0, guess, 0.1)
        exact = ndtr(total / 2 - epsilons / total) - np.exp(
            epsilons + log_ndtr(-total / 2 - epsilons / total)
        )
        assert np.all(deltas >= exact)


@pytest.mark.parametrize("seed", [47, 192])
def test_a_grid_far_too_coarse_still_bounds_adding_a_record(seed):
    """These draws tempt a tilt at which round-off underflows. With so little noise, the loss is constant."""
    rng = np.random.default_rng(seed)
    mu, rate, delta = 10 ** rng.uniform(0.5, 2), rng.uniform(0.01, 0.6), 10.0 ** -rng.integers(10, 30)
    guess, tolerance = -math.log1p(-rate) * 10 ** rng.uniform(0, 1.5), 10 ** rng.uniform(-1.5, 0)
    _, adding, _ = _fit([(make_levels(np.array([[mu]]), 0.1), rate)], delta, 0, guess, tolerance)
    total, indices = _Sum(adding, delta, guess), np.arange(-3, 4)
    exact = np.maximum(1 - (1 - rate) * np.exp(indices * total.width), 0)
    assert np.all(total.deltas(indices) >= 0.99 * exact)


def test_a_tiny_delta_falls_back_on_renyi():
    plans = [plan_of([1.5] * 60, POISSON), plan_of([5] * 8, FIXED)]
    peer = RdpAccountant(range(2, 128)).compose(PoissonSampledDpEvent(0.05, GaussianDpEvent(1.5)), 60)
    total = compose(plans, 1e-40)
    assert total.bound == "renyi"
    assert total.epsilon == pytest.approx(peer.compose(GaussianDpEvent(5), 2).get_epsilon(1e-40), rel=0.02)


def test_one_plan_has_its_own_certificate_and_totals_nest():
    first, second = plan_of(CROSSING, POISSON, 2, selection_rho=0.01), plan_of([2] * 8, POISSON)
    assert compose([first]) == first.certificate
    assert compose([compose(iter([first, second])), first]) == compose([first, second, first])


def test_selection_charges_add():
    plans = [plan_of([2] * 20, POISSON, selection_rho=rho) for rho in (0.25, 0.125)]
    assert compose(plans).epsilon == certify([2] * 40, POISSON, DELTA, selection_rho=0.375).epsilon
    banded = [plan_of([2] * 20, POISSON, 2, selection_rho=rho) for rho in (0.25, 0.125)]
    whole = certify([2] * 20, replace(POISSON, batch_size=100), DELTA, selection_rho=0.375)
    assert compose(banded).epsilon == pytest.approx(whole.epsilon, rel=2e-3)


def test_a_noisy_score_is_one_step_on_all_records():
    trial, score = (
        plan_of([2] * 20, POISSON, 2),
        certify([10.0] * 3, Poisson(batch_size=1000, records=1000), DELTA),
    )
    peer = PLDAccountant(value_discretization_interval=2e-3).compose(GaussianDpEvent(10), 3)
    peer.compose(PoissonSampledDpEvent(0.1, GaussianDpEvent(2)), 30)
    total = compose([trial, trial, trial, score])
    assert total.epsilon == pytest.approx(peer.get_epsilon(DELTA), rel=2e-3)
    assert total.adjacency == "add-remove"


def test_adjacencies_are_converted_or_refused():
    poisson, anywhere = plan_of([2] * 8, POISSON), plan_of([2], ANY)
    fixed = plan_of([2], FIXED, selection_rho=0.125)
    assert compose([poisson, fixed]).adjacency == "zero-out"
    total = compose([fixed, anywhere])
    assert (total.adjacency, total.rho) == ("replace-one", 4 * (0.125 + 0.125) + 0.5)
    assert any("converted to replace-one" in each for each in total.assumptions)
    for plans in ([poisson, anywhere], [poisson, fixed, anywhere]):
        with pytest.raises(NoiseplanError, match="mix add-remove and replace-one"):
            compose(plans)


def test_bad_ledgers_are_refused():
    plan = plan_of([2] * 8, POISSON)
    for plans, delta, cause in [
        ([], DELTA, "no plans"),
        (plan, DELTA, "must be a list"),
        ({plan}, DELTA, "must be a list"),
        ({"a": plan}, DELTA, "must be a list"),
        ([plan, "b.json"], DELTA, r"plans\[1\].*Plan.load"),
        ([plan, None], DELTA, "not a plan"),
        ([replace(plan.certificate)], DELTA, "only states its numbers"),
        ([plan, plan_of([2], POISSON, privacy_unit="client")], DELTA, "record and some a client"),
        ([plan, plan_of([2], FIXED, budget=Budget(epsilon=9, delta=1e-6))], None, "different deltas"),
        ([plan], math.nan, "delta must be"),
        ([plan], 1, "delta must be"),
    ]:
        with pytest.raises(NoiseplanError, match=cause):
            compose(plans, delta=delta)


def test_tiling_a_plan_by_hand_is_warned_of():
    plan = plan_of([2.0625] * 42, POISSON, 20)
    twice = np.tile(plan.noise_multipliers, 2)
    with pytest.warns(UserWarning, match="20 bands, but bands=1.*compose"):
        assert certify(twice, POISSON, DELTA).epsilon < plan.epsilon
    with pytest.warns(UserWarning, match="new group"):
        assert certify(twice, POISSON, DELTA, bands=20).epsilon < 0.95 * compose([plan, plan]).epsilon
    with warnings.catch_warnings(action="error"):
        assert certify(plan.noise_multipliers, POISSON, DELTA, bands=20) == plan.certificate
        certify(twice + 1, POISSON, DELTA)


@pytest.mark.parametrize(
    ("earlier", "sampling", "bands", "total", "least"),
    [
        ([([2] * 30, POISSON, 3), ([1.5] * 20, POISSON)], POISSON, 4, {"epsilon": 3, "delta": DELTA}, 0.997),
        ([([2] * 30, POISSON)], FIXED, 2, {"epsilon": 2, "delta": 1e-6, "selection_rho": 0.01}, 0.997),
        ([([2] * 30, POISSON)], FIXED, 1, {"epsilon": 0.7, "delta": DELTA}, 0.997),
        ([([4] * 8, FIXED)], FIXED, 2, {"epsilon": 2, "delta": DELTA}, 1 - 2e-8),
        ([([4] * 8, FIXED)], FIXED, 1, {"rho": 0.5, "selection_rho": 0.125}, 1 - 1e-12),
        ([([4] * 2, ANY)], FIXED, 1, {"rho": 1, "selection_rho": 0.125}, 1 - 1e-12),
    ],
)
def test_a_plan_gets_what_is_left_and_its_file_stands_alone(earlier, sampling, bands, total, least, tmp_path):
    spent = [plan_of(*run) for run in earlier]
    budget = Budget(**total, spent=spent)
    plan = plan_of(calibrate(np.linspace(1, 2, 24), sampling, budget, bands=bands), sampling, bands, budget)
    plan.save(tmp_path / "plan.json")
    loaded = Plan.load(tmp_path / "plan.json")
    assert loaded == plan
    assert json.loads((tmp_path / "plan.json").read_text())["version"] == 1
    together = compose([*spent, loaded], budget.delta)
    share = together.rho / budget.rho if budget.rho else together.epsilon / budget.epsilon
    assert least <= share <= 1 + 1e-13
    assert np.all(plan.recalibrated(sampling).noise_multipliers >= plan.noise_multipliers * (1 - 1e-3))
    with pytest.raises(NoiseplanError, match="overspent: with the earlier runs"):
        plan_of(plan.noise_multipliers * 0.95, sampling, bands, budget)


def test_a_design_spends_what_is_left():
    first = design(Linear([0, 1]), Budget(rho=0.25))
    budget = Budget(rho=1, spent=[first])
    second = design(Linear([0, 1 / 3]), budget)
    assert second.charges == pytest.approx([0.75 / 4, 0.75 * 3 / 4])
    assert (second.budget.rho, second.budget.spent) == (pytest.approx(0.75), ())
    assert "rho 1, less 1 earlier run" in second.notes.verdict
    assert pickle.loads(pickle.dumps(budget)) == budget != Budget(rho=1)
    assert repr(Budget(rho=1)) == "Budget(epsilon=None, delta=None, rho=1.0, selection_rho=0.0)"


def test_a_finished_plan_must_pay_for_the_selection_that_a_budget_declares():
    budget = Budget(rho=1, spent=[plan_of([2], ANY)])
    unpaid, paid = certify([2], ANY), certify([math.sqrt(8)], ANY, selection_rho=0.25)
    assert spends_the_rest(unpaid, budget)
    assert not spends_the_rest(unpaid, replace(budget, selection_rho=0.25))
    assert spends_the_rest(paid, replace(budget, selection_rho=0.25))


def test_a_delta_that_pays_for_a_run_without_noise_is_refused():
    budget = Budget(epsilon=0.01, delta=0.01, spent=[certify([200], FIXED)])
    rare = Poisson(batch_size=1, records=1000)
    with pytest.raises(NoiseplanError, match="not spent even with no noise"):
        calibrate([1, 1], rare, budget)
    total = compose([*budget.spent, certify(calibrate([1] * 24, POISSON, budget), POISSON, 0.01)])
    assert 0.00997 <= total.epsilon <= 0.01


def test_budgets_that_leave_nothing_or_do_not_fit_are_refused():
    poisson, anywhere = plan_of([2] * 30, POISSON), plan_of([2], ANY)
    nearly = Budget(epsilon=poisson.epsilon * 1.001, delta=DELTA, spent=[poisson])
    clients = Budget(rho=1, spent=[plan_of([2], ANY, privacy_unit="client")])
    for attempt, cause in [
        (lambda: Budget(epsilon=0.5, delta=DELTA, spent=[poisson]), "already spend epsilon 0.6"),
        (lambda: Budget(rho=1, spent=[anywhere, anywhere]), "already spend rho 1,"),
        (lambda: Budget(rho=9, spent=[poisson]), "rho budget cannot"),
        (lambda: Budget(rho=9, spent=anywhere), "spent must be a list"),
        (lambda: calibrate([1], POISSON, nearly), "next to nothing"),
        (
            lambda: calibrate([1], ANY, Budget(rho=1, selection_rho=0.5, spent=[anywhere])),
            "selection_rho 0.5",
        ),
        (
            lambda: calibrate([1], FIXED, Budget(rho=2, selection_rho=0.6, spent=[anywhere])),
            "next to nothing",
        ),
        (lambda: calibrate([1], ANY, Budget(rho=1, spent=[anywhere]), floor=0.6), "floor of 0.6"),
        (lambda: design(Linear([0, 1]), replace(nearly, epsilon=9)), "mix add-remove and replace-one"),
        (lambda: design(Linear([0, 1]), clients), "protect a client"),
    ]:
        with pytest.raises(NoiseplanError, match=cause):
            attempt()


@pytest.mark.parametrize("name", ["poisson-banded", "fixed-order-toeplitz", "any-batches-plain"])
def test_plans_of_the_first_release_compose_and_keep_their_bytes(name, tmp_path):
    path = SAMPLES / "pickled" / f"{name}.json"
    pickled, loaded = pickle.loads(path.with_suffix(".pickle").read_bytes()), Plan.load(path)
    assert compose([pickled, pickled], DELTA) == compose([loaded, loaded], DELTA)
    pickled.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == path.read_text()


@pytest.mark.parametrize(
    ("sigmas", "sampling", "bands", "delta"),
    [
        ([1.2] * 20 + [2] * 30, POISSON, 1, DELTA),
        (CROSSING, POISSON, 2, 1e-3),
        (CROSSING, POISSON, 2, 1e-9),
        ([4, 4, 2, 4, 4, 4, 3], FIXED, 2, DELTA),
        ([4, 5, 4], ANY, 1, DELTA),
    ],
)
def test_an_event_gives_a_reviewer_the_same_epsilon(sigmas, sampling, bands, delta):
    plan = plan_of(sigmas, sampling, bands, Budget(epsilon=100, delta=delta))

    def recomputed(event):
        return PLDAccountant(value_discretization_interval=2e-3).compose(event).get_epsilon(delta)

    epsilon = recomputed(plan.dp_event())
    assert epsilon == pytest.approx(plan.epsilon, rel=3e-3)
    assert epsilon == max(recomputed(plan.dp_event(group)) for group in range(sampling.period(bands)))
    with pytest.raises(NoiseplanError, match="no group 4"):
        plan.dp_event(4)


def test_an_event_is_for_the_loudest_group_where_all_have_epsilon_zero():
    plan = plan_of([90, 30, 60], POISSON, 3, Budget(epsilon=1, delta=0.01))
    assert plan.epsilon == 0
    assert plan.dp_event() == plan.dp_event(1)


def test_an_event_includes_the_selection():
    plan = plan_of([2, 2], ANY, budget=Budget(rho=2, selection_rho=0.25))
    assert RdpAccountant([3]).compose(plan.dp_event()).rdp == pytest.approx([3 * 1.25])
