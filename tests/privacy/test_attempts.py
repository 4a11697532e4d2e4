"""What repeated steps cost, against the mechanism written out in full and against a second accountant."""

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant

from noiseplan.privacy.attempts import Attempt, repeated_steps, run_of
from noiseplan.privacy.certificate import certify_runs, runs_of
from noiseplan.privacy.sampling import FixedOrder, Poisson

from ..support.plans import plan_of


def spent(plan, *spans):
    return certify_runs([run_of(runs_of(plan.certificate)[0], [Attempt(*x) for x in spans])], 1e-5)


def drawn_history(stream, steps):
    """Attempts that each go on from some step of an earlier one. A path lists what led to a release."""
    spans, paths = [], [()]
    for attempt in range(stream.integers(1, 5)):
        unfinished = [path for path in paths if len(path) < steps]
        path = unfinished[stream.integers(len(unfinished))] if attempt else ()
        spans.append((len(path), int(stream.integers(len(path) + 1, steps + 1))))
        for step in range(*spans[-1]):
            paths.append(path := (*path, (attempt, step)))
    return spans, paths[1:]


@pytest.mark.parametrize("bands", [1, 2, 4])
@pytest.mark.parametrize("seed", range(25))
def test_the_charge_bounds_the_shift_of_all_releases_together(seed, bands):
    plan = plan_of(FixedOrder(batch_size=4, records=18), 11, bands)
    spans, paths = drawn_history(np.random.default_rng(seed), plan.steps)
    shifts = plan.strategy().toarray() / plan.noise_multipliers
    # Each release has unit noise of its own, and is shifted by the record's uses on the way to it.
    true = max(sum(shifts[len(path) - 1, group::4].sum() ** 2 for path in paths) / 2 for group in range(4))
    assert true <= spent(plan, *spans).rho * (1 + 1e-12)
    assert bands > 1 or spent(plan, *spans).rho == pytest.approx(true)


def test_a_clean_resume_costs_nothing():
    plan = plan_of(Poisson(batch_size=4, records=18), 9, 3)
    assert spent(plan, (0, 4), (4, 4), (4, 7), (7, 9)) == plan.certificate
    assert repeated_steps([Attempt(0, 4), Attempt(4, 9)]) == 0


@pytest.mark.parametrize(
    ("bands", "multipliers"),
    # With 2 bands, step 3 is shown twice, and its group then has steps 1, 3, 5 and 7, and 5 and 7 again.
    [(1, [2.0] * 12), (2, [2.0] * 5 + [2**0.5])],
)
def test_a_second_accountant_agrees_under_poisson_sampling(bands, multipliers):
    plan, peer = plan_of(Poisson(batch_size=4, records=40), 8, bands, sigma=2.0), PLDAccountant()
    for sigma in multipliers:
        peer.compose(PoissonSampledDpEvent(0.1 * bands, GaussianDpEvent(sigma)))
    found = spent(plan, (0, 8), (4, 8))
    assert found.epsilon == pytest.approx(peer.get_epsilon(1e-5), rel=0.01)
    assert "4 repeated steps" in " ".join(found.assumptions)


def test_a_group_that_no_attempt_reached_costs_nothing():
    plan = plan_of(Poisson(batch_size=4, records=18), 9, 4)
    assert (
        spent(plan, (0, 2)).epsilon
        < spent(plan, (0, 2), (1, 2)).epsilon
        < spent(plan, (0, 2), (0, 2), (1, 2)).epsilon
    )
