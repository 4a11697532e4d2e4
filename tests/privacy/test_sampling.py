"""What is drawn is what is charged. Every sampling in SAMPLINGS is held to this, with no line added here."""

import dataclasses
import math
import pickle

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant
from scipy import stats

from noiseplan import Budget, NoiseplanError, Plan, Poisson, certify
from noiseplan.cli.flags import RunFlags, SamplingName
from noiseplan.integrations.batches import BatchIndices
from noiseplan.privacy.notes import DesignNotes
from noiseplan.privacy.sampling import SAMPLINGS, Sampling
from noiseplan.privacy.strategy import Strategy

SIZES = {"batch_size": 4, "records": 22}
RECORDS, STEPS, RUNS, DELTA = SIZES["records"], 15, 600, 1e-5
SIGMAS = np.random.default_rng(0).choice([1.5, 2.0, 4.0], STEPS)
CLIPS_MOVED = {"add-remove": 1, "zero-out": 1, "replace-one": 2}
UNLIKELY = 1e-7
NOTES = DesignNotes(
    method="uniform", requested="uniform", objective="loss", floor=0, seed=0, evidence="none", verdict=""
)


def example(kind):
    return kind(**{field.name: SIZES[field.name] for field in dataclasses.fields(kind)})


def plan_of(sampling, separation):
    correlation, budget = Strategy.toeplitz(np.ones(separation), STEPS), Budget(epsilon=100, delta=DELTA)
    return Plan(SIGMAS, sampling=sampling, budget=budget, clip=1, notes=NOTES, correlation=correlation)


def uses_of(plan, records=RECORDS):
    """How often each record is in each batch: runs by steps by records."""
    runs = (BatchIndices(plan, records, insecure_seed=seed) for seed in range(RUNS))
    return np.array([[np.bincount(batch, minlength=records) for batch in run] for run in runs])


EXAMPLES = [example(kind) for kind in SAMPLINGS.values()]
CASES = [(each, gap) for each in EXAMPLES for gap in (1, 3, 5) if gap <= each.max_separation]
each_sampling = pytest.mark.parametrize("sampling", EXAMPLES, ids=lambda sampling: sampling.kind)


@pytest.fixture(scope="module", params=CASES, ids=lambda case: f"{case[0].kind}-{case[1]}")
def drawn(request):
    plan = plan_of(*request.param)
    return plan, uses_of(plan)


def groups_in(plan, uses):
    """Whether a record was ever used in each group's steps: groups by runs by records."""
    period = plan.sampling.period(plan.bands)
    return np.array([uses[:, group::period].any(1) for group in range(period)])


def check_coins(plan, uses):
    """The steps after a record's first use toss independent coins at the rate that is charged."""
    period, rate = plan.sampling.period(plan.bands), plan.sampling.group_rate(plan.bands)
    first, second, third = (uses[:, turn * period : (turn + 1) * period] == 1 for turn in range(3))
    for coins in (second[first], third[first & second], third[first & ~second]):
        assert stats.binomtest(coins.sum(), coins.size, rate).pvalue > UNLIKELY
    # Whether one record is drawn tells nothing of another.
    assert stats.chi2_contingency(stats.contingency.crosstab(*uses[:, 0, :2].T).count).pvalue > UNLIKELY


def test_a_record_keeps_to_one_group_and_its_separation(drawn):
    plan, uses = drawn
    assert uses.max() == 1
    assert groups_in(plan, uses).sum(0).max() == 1
    for gap in range(1, plan.bands):
        assert not (uses[:, gap:] & uses[:, :-gap]).any()


def test_rho_is_what_the_unluckiest_record_pays(drawn):
    plan, uses = drawn
    if plan.sampling.is_amplified:
        assert plan.rho is None
        return
    assert plan.sampling.group_rate(plan.bands) == 1
    # Column t of C has norm 1, and a record's columns must not overlap: the norm of their sum tells both.
    shifts = plan.strategy().toarray() @ (uses * CLIPS_MOVED[plan.sampling.adjacency] / SIGMAS[:, None])
    paid = (shifts**2).sum(1).max() / 2
    assert paid <= plan.rho * (1 + 1e-12)
    if plan.sampling.repeats_batches:
        assert paid == pytest.approx(plan.rho)


def test_amplification_is_claimed_only_for_independent_coins(drawn):
    if drawn[0].sampling.is_amplified:
        check_coins(*drawn)
    else:
        assert drawn[0].certificate.bound == "gaussian"


def test_epsilon_is_a_second_accountants_for_the_worst_group(drawn):
    plan, _ = drawn
    sampling, epsilons = plan.sampling, []
    for group in range(period := sampling.period(plan.bands)):
        accountant = PLDAccountant(value_discretization_interval=2e-3)
        for sigma, count in zip(*np.unique(SIGMAS[group::period], return_counts=True), strict=True):
            step = GaussianDpEvent(sigma / CLIPS_MOVED[sampling.adjacency])
            accountant.compose(PoissonSampledDpEvent(sampling.group_rate(plan.bands), step), int(count))
        epsilons.append(accountant.get_epsilon(DELTA))
    assert plan.epsilon == pytest.approx(max(epsilons), rel=0.01)


def test_batches_have_the_sizes_and_the_repeats_that_a_design_simulates(drawn):
    plan, uses = drawn
    sampling, sizes = plan.sampling, uses[:, 0].sum(1)
    law, period = stats.binom(*sampling.size_law()), sampling.period(plan.bands)
    assert law.mean() == pytest.approx(sampling.batch_size)
    assert sizes.mean() == pytest.approx(law.mean(), abs=5 * law.std() / math.sqrt(RUNS))
    assert sizes.var() == pytest.approx(law.var(), rel=0.3)
    assert sampling.size_is_secret == (sizes.var() > 0)
    assert sampling.repeats_batches == np.array_equal(uses[:, period:], uses[:, :-period])


def test_a_saved_assignment_resumes_the_groups_and_a_wrong_one_is_refused(drawn):
    plan, uses = drawn
    saved = BatchIndices(plan, RECORDS, insecure_seed=0).assignment
    resumed = BatchIndices(plan, RECORDS, start=1, assignment=saved.tolist())
    later = np.array([np.bincount(batch, minlength=RECORDS) for batch in resumed])
    assert groups_in(plan, uses[:1] | np.vstack([uses[0, :1], later])).sum(0).max() == 1
    for wrong in (
        np.append(saved, 0),
        saved[None],
        np.full(RECORDS, -1),
        np.full(RECORDS, 0.5),
        ["a"] * RECORDS,
    ):
        with pytest.raises(NoiseplanError, match="does not fit"):
            BatchIndices(plan, RECORDS, assignment=wrong)


def test_the_contract_notices_a_draw_above_the_charged_rate():
    class Eager(Poisson):
        def draw(self, group_size, separation, stream):
            return np.flatnonzero(stream.random(group_size) < 1.15 * self.group_rate(separation))

    plan = plan_of(example(Eager), 3)
    with pytest.raises(AssertionError):
        check_coins(plan, uses_of(plan))


@each_sampling
def test_what_it_cannot_draw_is_refused(sampling):
    assert sampling.period(sampling.max_separation) >= sampling.max_separation
    with pytest.raises(NoiseplanError, match="separation"):
        certify(SIGMAS, sampling, DELTA, bands=sampling.max_separation + 1)
    fewest, most, in_words = sampling.dataset_sizes()
    assert fewest <= RECORDS <= most
    for records in [math.ceil(fewest) - 1] + ([math.floor(most) + 1] if most < math.inf else []):
        with pytest.raises(NoiseplanError, match=in_words):
            BatchIndices(plan_of(sampling, 1), records)


@each_sampling
def test_being_listed_gives_it_a_file_a_flag_and_a_fingerprint(sampling, tmp_path):
    plan = plan_of(sampling, 1)
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json").sampling == pickle.loads(pickle.dumps(sampling)) == sampling
    flags = RunFlags(SamplingName(sampling.kind), None, **SIZES, bands=None, selection_rho=None)
    assert flags.to_sampling() == sampling
    others = [other for other in EXAMPLES if other != sampling]
    others += [dataclasses.replace(sampling, **{name: size + 1}) for name, size in vars(sampling).items()]
    assert plan.fingerprint not in [plan_of(other, 1).fingerprint for other in others]
    with pytest.raises(dataclasses.FrozenInstanceError):
        sampling.unit_charge = 0.0


@each_sampling
def test_its_words_follow_the_unit_of_privacy(sampling):
    stated = certify(SIGMAS, sampling, DELTA, bands=sampling.max_separation, privacy_unit="client")
    words = f"{stated.assumptions[0]} {sampling.summary('client')}".lower()
    assert "record" not in words
    assert "step" not in words


def test_a_sampling_that_is_not_listed_is_not_certified():
    members = {name: getattr(Poisson, name) for name in Sampling.__abstractmethods__}
    with pytest.raises(NoiseplanError, match=r"must be Poisson\(...\), FixedOrder\(...\) or AnyBatches"):
        certify(SIGMAS, type("Unlisted", (Sampling,), members)(batch_size=4), DELTA)
