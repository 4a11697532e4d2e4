import numpy as np
import pytest
import torch
from scipy import stats

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import FixedOrder, Poisson
from noiseplan.privacy.strategy import Strategy
from noiseplan.training.noise.randomness import Randomness

from ..support.loops import SAMPLINGS, named_plan, noise_only, observe, release
from ..support.plans import NOTES, TOLERATED, covariance_error, plan_of


@pytest.mark.parametrize("name", SAMPLINGS)
@pytest.mark.parametrize(
    "options",
    [{}, {"clipping": "ghost"}, {"clipping": "per-layer"}, {"max_physical_batch_size": 2}],
    ids=str,
)
def test_the_weights_move_by_the_plans_noise(name, options):
    plan = named_plan(name)
    noises, _ = observe(plan, *noise_only(plan, insecure_seed=1, **options))
    mixing = plan.clip * np.diag(plan.noise_multipliers) @ np.linalg.inv(plan.strategy().toarray())
    assert np.var(noises, axis=1) == pytest.approx(np.diag(mixing @ mixing.T), rel=0.05)
    assert covariance_error(plan, noises) < TOLERATED


def test_the_measure_notices_wrong_noise():
    plan, timed = named_plan("fixed-correlated"), named_plan("fixed")
    noises = np.array(observe(plan, *noise_only(plan, insecure_seed=1))[0])
    assert covariance_error(plan, 0.96 * noises) > TOLERATED
    assert covariance_error(plan, np.roll(noises, 1, axis=0)) > TOLERATED
    assert covariance_error(timed, noises) > TOLERATED


def test_a_toeplitz_plan_streams_too():
    timed = named_plan("fixed")
    plan = Plan(
        timed.noise_multipliers,
        sampling=timed.sampling,
        budget=timed.budget,
        clip=1.0,
        notes=NOTES,
        correlation=Strategy.toeplitz([1, 0.5], timed.steps),
    )
    assert covariance_error(plan, observe(plan, *noise_only(plan, insecure_seed=2))[0]) < TOLERATED


@pytest.mark.parametrize("bands", [1, 3])
def test_empty_batches_are_noised_and_counted(bands):
    plan = plan_of(Poisson(batch_size=1, records=18), 12, bands)
    noises, batches = observe(plan, *noise_only(plan, insecure_seed=0))
    assert [] in batches
    assert covariance_error(plan, noises) < TOLERATED


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_noise_survives_the_parameters_precision(dtype):
    plan = named_plan("fixed-correlated")
    model, optimizer, loader = noise_only(plan, dtype=dtype, insecure_seed=0)
    noises = []
    for inputs, _ in loader:
        assert optimizer.state_dict()["noiseplan"]["noise_history"].dtype.itemsize >= 4
        model(inputs.to(dtype)).mean().backward()
        optimizer.step()
        noises.append(release(model, plan))
    assert covariance_error(plan, noises) < TOLERATED


def test_the_history_fits_the_limit_or_the_run_is_refused():
    plan = plan_of(FixedOrder(batch_size=4, records=18), 9, 4)
    _, optimizer, _ = noise_only(plan, width=100, noise_memory=1200)
    assert optimizer.state_dict()["noiseplan"]["noise_history"].nbytes == 1200
    with pytest.raises(NoiseplanError, match=r"1,200 bytes.*at most 3 bands"):
        noise_only(plan, width=100, noise_memory=1199)


def run(**options):
    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002
    plan = named_plan("poisson-correlated")
    return observe(plan, *noise_only(plan, **options))


@pytest.mark.parametrize("secure", [False, True])
def test_global_seeds_fix_neither_noise_nor_batches(secure):
    (noises, batches), (other_noises, other_batches) = run(secure=secure), run(secure=secure)
    assert batches != other_batches
    assert abs(np.corrcoef(noises[0], other_noises[0])[0, 1]) < 0.05
    assert covariance_error(named_plan("poisson-correlated"), noises) < TOLERATED


def test_insecure_seed_repeats_a_run_and_all_its_bits_count():
    first, again, other = (run(insecure_seed=seed) for seed in (5, 5, 5 + 2**32))
    assert np.array_equal(first[0], again[0])
    assert first[1] == again[1] != other[1]
    assert abs(np.corrcoef(first[0][0], other[0][0])[0, 1]) < 0.05


def test_secure_noise_is_gaussian_and_comes_from_chacha20():
    randomness = Randomness(bytes(32), secure=True)
    state = randomness.stream("noise").bit_generator.state
    assert ("ChaCha" in state["bit_generator"], state["state"]["rounds"]) == (True, 20)
    assert stats.kstest(randomness.normal(0, 100_000, np.float32), "norm").pvalue > 0.001


@pytest.mark.parametrize("options", [{"secure": True, "insecure_seed": 0}, {"insecure_seed": 1.5}])
def test_bad_seeds_are_refused(options):
    with pytest.raises(NoiseplanError, match="insecure_seed"):
        run(**options)
