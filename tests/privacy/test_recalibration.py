import numpy as np
import pytest
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant

import noiseplan as npl
from noiseplan.privacy.calibration import calibrate
from noiseplan.privacy.notes import DesignNotes, Gain
from noiseplan.privacy.strategy import Strategy

IN_TURN = npl.FixedOrder(batch_size=10, records=40)
SHAPE = np.array([1, 1, 2, 2, 3, 3, 4, 4.0])


def make_plan(budget, bands=1, sampling=IN_TURN):
    gain = Gain(measure="loss", estimate=0.2, low=0.1, high=0.3)
    notes = DesignNotes(
        method="correlated",
        requested="auto",
        objective="loss",
        floor=1e-3,
        seed=0,
        evidence="public-data",
        verdict="This plan helps.",
        gain=gain,
    )
    return npl.Plan(
        calibrate(SHAPE, sampling, budget, bands=bands),
        sampling=sampling,
        budget=budget,
        clip=0.3,
        notes=notes,
        correlation=Strategy.toeplitz(0.5 ** np.arange(bands), 8),
        lr_scale=3,
        privacy_unit="client",
    )


@pytest.mark.parametrize(
    ("sampling", "heaviest"),
    [
        (npl.FixedOrder(batch_size=20, records=40), 10),
        (npl.FixedOrder(batch_size=40, records=40), 20),
        (npl.FixedOrder(batch_size=5, records=40), 4),
        (npl.AnyBatches(batch_size=10), 20),
    ],
)
def test_the_most_charged_client_spends_the_budget_again(sampling, heaviest):
    old = make_plan(npl.Budget(rho=1))
    new = old.recalibrated(sampling)
    assert new.charges == pytest.approx(SHAPE / heaviest)
    assert (new.sampling, new.certificate.adjacency) == (sampling, sampling.adjacency)
    assert new.notes.floor == pytest.approx(1e-3 * 6 / heaviest)
    assert (old.sampling, old.charges.tolist()) == (IN_TURN, pytest.approx(SHAPE / 6))


def test_a_poisson_certificate_agrees_with_dp_accounting():
    plan = make_plan(npl.Budget(epsilon=2, delta=1e-5), 2).recalibrated(npl.Poisson(batch_size=8, records=40))
    accountant = PLDAccountant(value_discretization_interval=1e-3)
    for sigma in plan.noise_multipliers[1::2]:
        accountant.compose(PoissonSampledDpEvent(0.4, GaussianDpEvent(sigma)))
    assert 1.97 < accountant.get_epsilon(1e-5) <= 2


def test_the_run_is_kept_and_the_findings_are_not(tmp_path):
    old = make_plan(npl.Budget(rho=1), bands=2)
    new = old.recalibrated(npl.FixedOrder(batch_size=20, records=40))
    assert (new.correlation, new.clip, new.privacy_unit) == (old.correlation, 0.3, "client")
    assert (new.notes.gain, new.notes.evidence, new.lr_scale) == (None, "none", 1)
    assert "has not been tested" in new.notes.verdict
    assert new.fingerprint != old.fingerprint
    new.save(tmp_path / "plan.json")
    assert npl.Plan.load(tmp_path / "plan.json") == new


@pytest.mark.parametrize(
    ("sampling", "message"),
    [
        (npl.FixedOrder(batch_size=20, records=40), "separation of 4"),
        (npl.Poisson(batch_size=20, records=40), "at most 2 bands"),
        (npl.AnyBatches(batch_size=10), "separation of 4"),
        (0.1, "sampling must be"),
    ],
)
def test_a_participation_that_cannot_separate_the_bands_is_refused(sampling, message):
    with pytest.raises(npl.NoiseplanError, match=message):
        make_plan(npl.Budget(epsilon=2, delta=1e-5), bands=4).recalibrated(sampling)


def test_a_rho_budget_cannot_move_to_poisson():
    with pytest.raises(npl.NoiseplanError, match="epsilon"):
        make_plan(npl.Budget(rho=1)).recalibrated(npl.Poisson(batch_size=10, records=40))


ANY, POISSON = npl.AnyBatches(batch_size=10), npl.Poisson(batch_size=10, records=40)
SELECTING = npl.Budget(epsilon=4, delta=1e-5, selection_rho=0.02)


def test_replacing_a_record_costs_what_it_costs_a_gaussian_selection():
    """A sum of values in [-1, 1] with noise 5: blanking a record moves it by 1, and replacing one by 2."""
    new = make_plan(npl.Budget(rho=1, selection_rho=1**2 / (2 * 5**2))).recalibrated(ANY)
    assert new.budget == npl.Budget(rho=1, selection_rho=2**2 / (2 * 5**2))
    assert new.charges.sum() == pytest.approx(0.92)


@pytest.mark.parametrize(
    ("old", "new", "rho"),
    [
        (POISSON, ANY, 0.08),
        (POISSON, IN_TURN, 0.02),
        (POISSON, POISSON, 0.02),
        (ANY, IN_TURN, 0.02),
        (ANY, ANY, 0.02),
    ],
)
def test_a_selection_charge_follows_the_adjacency(old, new, rho):
    assert make_plan(SELECTING, sampling=old).recalibrated(new).budget.selection_rho == rho


@pytest.mark.parametrize("old", [IN_TURN, ANY])
def test_a_selection_that_may_have_shown_the_size_needs_its_own_charge_under_poisson(old):
    plan = make_plan(SELECTING, sampling=old)
    with pytest.raises(npl.NoiseplanError, match=r"recalibrated\(sampling, selection_rho="):
        plan.recalibrated(POISSON)
    assert plan.recalibrated(POISSON, selection_rho=0.03).budget.selection_rho == 0.03


def test_a_selection_that_outgrows_the_budget_says_why():
    with pytest.raises(npl.NoiseplanError, match=r"replace-one .* charged 1\.2, not 0\.3"):
        make_plan(npl.Budget(rho=1, selection_rho=0.3)).recalibrated(ANY)
