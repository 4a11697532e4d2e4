import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from noiseplan import AnyBatches, certify
from noiseplan.errors import NoiseplanError
from noiseplan.integrations import _jax_runs
from noiseplan.integrations.optax import NoiseState, add_noise, clipped_sum, epsilon_spent, save_statement
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import FixedOrder

from ..support.plans import GEOMETRY, TOLERATED, covariance_error, plan_of

SAMPLES = Path(__file__).parent / "samples"
SUM = {"bias": np.full(2000, 8, np.float32), "weight": np.full((100, 80), -4, np.float32)}


def plan_with(bands, **options):
    return plan_of(FixedOrder(batch_size=4, records=18), 9, bands, **options)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def run(transformation, state, steps, how="eager", total=SUM):
    """Returns the noise in each update, and the last state."""

    def step(state, _):
        return transformation.update(total, state)[::-1]

    if how == "scan":
        state, stacked = jax.lax.scan(step, state, length=steps)
        updates = [jax.tree.map(lambda leaf, t=t: np.asarray(leaf)[t], stacked) for t in range(steps)]
    else:
        updates, step = [], jax.jit(step) if how == "jit" else step
        for _ in range(steps):
            state, update = step(state, None)
            updates.append(update)
    return [4 * flat(update) - flat(total) for update in updates], state


@pytest.mark.parametrize("how", ["eager", "jit", "scan"])
@pytest.mark.parametrize("bands", [1, 4])
def test_updates_are_the_sum_plus_the_plans_noise_over_the_batch_size(bands, how):
    plan = plan_with(bands)
    noise = add_noise(plan, secure=how == "jit")
    noises, state = run(noise, noise.init(SUM), plan.steps, how)
    assert covariance_error(plan, noises) < TOLERATED
    with pytest.raises(
        NoiseplanError if how == "eager" else (jax.errors.JaxRuntimeError, ValueError),
        match="budget is spent",
    ):
        run(noise, state, 1, how)


def test_noise_never_repeats_unless_a_seed_asks():
    noise, seeded = add_noise(plan_with(4)), add_noise(plan_with(4), insecure_seed=1)
    first, second = (run(noise, noise.init(SUM), 1, "jit")[0][0] for _ in range(2))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.06
    eager, scanned = (np.array(run(seeded, seeded.init(SUM), 5, how)[0]) for how in ("eager", "scan"))
    assert np.abs(eager - scanned).max() < 1e-4


def test_an_interruption_at_any_step_keeps_the_covariance():
    plan = plan_with(4)
    for stop in range(plan.steps):
        noises, state = run(add_noise(plan), add_noise(plan).init(SUM), stop)
        more, _ = run(add_noise(plan), jax.tree.map(np.array, state), plan.steps - stop)
        assert covariance_error(plan, noises + more) < TOLERATED


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", [1, 2])
def test_a_state_of_each_format_still_resumes(version):
    plan, saved = Plan.load(SAMPLES / "plan.json"), dict(np.load(SAMPLES / f"optax-state-{version}.npz"))
    noises = saved.pop("noises")
    total = np.zeros(noises.shape[1], np.float32)
    more, _ = run(add_noise(plan), NoiseState(**saved), plan.steps - len(noises), total=total)
    assert covariance_error(plan, [*noises, *more]) < TOLERATED


@pytest.mark.parametrize(
    ("state", "total", "match"),
    [
        (lambda: add_noise(plan_with(4, clip=2.0)).init(SUM), SUM, "another plan"),
        (lambda: add_noise(plan_with(1)).init(SUM), SUM, "another plan"),
        (lambda: add_noise(plan_with(4)).init(SUM)._replace(version=99), SUM, "Upgrade"),
        (lambda: add_noise(plan_with(4)).init(np.ones(3)), np.ones((4, 3)), "not per-record"),
        (lambda: add_noise(plan_with(4)).init(np.ones(3)), np.ones(3, jnp.bfloat16), "rounding"),
        (lambda: add_noise(plan_with(4), noise_memory=119_999).init(SUM), SUM, "120,000 bytes"),
    ],
)
def test_refusals(state, total, match):
    with pytest.raises(NoiseplanError, match=match):
        add_noise(plan_with(4)).update(total, state())


def test_a_release_on_each_device_is_refused():
    noise = add_noise(plan_with(1))
    with pytest.raises(NoiseplanError, match="each device"):
        jax.pmap(lambda total: noise.update(total, noise.init(total)))(jnp.ones((1, 3)))


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_clipped_sum_matches_a_loop_over_records(smooth, dtype):
    plan = plan_with(1, smooth_clip=smooth)
    rows = (np.random.default_rng(0).normal(size=(7, 7)) * np.geomspace(1e-3, 1e4, 7)[:, None]).astype(dtype)
    rows[1, 0], rows[2, 3] = np.nan, np.inf
    gradients, mask = (rows[:, 0], rows[:, 1:].reshape(7, 2, 3)), np.arange(7) != 4
    expected = 0
    for row in rows[[0, 3, 5, 6]].astype(float):
        ratio = np.linalg.norm(row) / plan.clip
        expected += row / (np.hypot(1, ratio) if smooth else max(1, ratio))
    assert flat(jax.jit(lambda g: clipped_sum(plan, g, mask))(gradients)) == pytest.approx(expected, abs=1e-6)


def test_clipped_sum_of_no_records_is_zero_and_unbatched_gradients_are_refused():
    assert flat(clipped_sum(plan_with(1), [np.ones((0, 2)), np.ones(0)])).tolist() == [0, 0, 0]
    with pytest.raises(NoiseplanError, match="one row for each record"):
        clipped_sum(plan_with(1), SUM)


def test_it_chains_with_an_optimizer():
    plan = plan_with(4)
    chained = optax.chain(add_noise(plan), optax.sgd(1.0), optax.scale(-1))
    assert covariance_error(plan, run(chained, chained.init(SUM), plan.steps, "scan")[0]) < TOLERATED


def test_the_example_trains_without_torch(tmp_path):
    example, path = Path(__file__).parents[2] / "examples" / "optax_digits.py", tmp_path / "plan.json"
    plan_of(FixedOrder(batch_size=250, records=1500), 30, 6, clip=1.0).save(path)
    script = (
        f"import runpy, sys; runpy.run_path({str(example)!r}, run_name='__main__'); "
        "print('torch' in sys.modules)"
    )
    output = subprocess.run(
        [sys.executable, "-c", script, path], capture_output=True, text=True, check=True
    ).stdout
    *_, accuracy, torch_imported = output.split()
    assert float(accuracy.rstrip("%")) > 60
    assert torch_imported == "False"


@pytest.mark.parametrize("optimizer", [lambda rate: optax.sgd(rate, momentum=0.9), optax.adamw])
def test_a_last_scale_in_the_chain_multiplies_a_scheduled_rate(optimizer):
    """The way that the docs give to apply `lr_scale`."""
    plan, schedule = plan_with(1, lr_scale=3), optax.linear_schedule(0.1, 0.01, 3)

    def train(*parts):
        chain, params = optax.chain(add_noise(plan, insecure_seed=0), *parts), jnp.ones(4)
        state = chain.init(params)
        for _ in range(3):
            updates, state = chain.update(params, state, params)
            params = optax.apply_updates(params, updates)
        return params

    scaled = train(optimizer(schedule), optax.scale(plan.lr_scale))
    np.testing.assert_allclose(scaled, train(optimizer(lambda step: 3 * schedule(step))), atol=1e-5)


def test_a_plan_with_a_geometry_runs_without_it_and_warns():
    with pytest.warns(UserWarning, match="goes without it"):
        shaped = add_noise(plan_with(4, geometry=GEOMETRY), insecure_seed=0)
    plain = add_noise(plan_with(4), insecure_seed=0)
    assert np.array_equal(*(run(noise, noise.init(SUM), 3)[0] for noise in (shaped, plain)))


SMALL = np.zeros(3, np.float32)


@pytest.mark.parametrize("around", [lambda step: step, jax.jit], ids=["plain", "compiled before"])
@pytest.mark.parametrize("bands", [1, 4])
def test_a_sweep_under_vmap_and_a_derivative_are_refused(bands, around):
    noise = add_noise(plan_with(bands))
    step = around(lambda total: noise.update(total, noise.init(SMALL))[0].sum())
    step(SMALL)
    with pytest.raises(NoiseplanError, match="same noise"):
        jax.vmap(step)(np.ones((2, 3), np.float32))
    with pytest.raises(NoiseplanError, match="derivative"):
        jax.grad(step)(SMALL)


@pytest.mark.parametrize(
    "part",
    [
        lambda noise: optax.masked(noise, {"bias": True, "weight": False}),
        lambda noise: optax.partition({1: noise, 2: optax.identity()}, {"bias": 1, "weight": 2}),
        lambda noise: optax.masked(optax.flatten(noise), {"bias": True, "weight": False}),
        lambda noise: optax.MultiSteps(noise, 4),
        lambda noise: optax.conditionally_transform(noise, lambda step: step > 1),
    ],
)
def test_a_wrapper_that_could_bypass_the_noise_is_refused(part):
    with pytest.raises(NoiseplanError, match="no noise"):
        part(add_noise(plan_with(1))).init(SUM)


@pytest.mark.filterwarnings("ignore:This state is of step", "ignore:.*missing or out of date")
@pytest.mark.parametrize("how", ["eager", "jit", "scan"])
def test_steps_from_an_older_state_are_counted_in_any_process(how, monkeypatch, tmp_path):
    def epsilon_of(*steps):
        return pytest.approx(certify(plan.noise_multipliers[[*steps]], plan.sampling, 1e-5).epsilon)

    noise = optax.chain(add_noise(plan := plan_of(AnyBatches(batch_size=4), 6)), optax.sgd(1))
    start = noise.init(SMALL)
    assert epsilon_spent(plan, start) == 0
    early = run(noise, start, 2, how, SMALL)[1]
    assert epsilon_spent(plan, run(noise, early, 3, how, SMALL)[1]) == epsilon_of(*range(5))
    later = run(noise, early, 2, how, SMALL)[1]
    monkeypatch.setattr(_jax_runs, "_LIVE", {})
    save_statement(plan, end := run(noise, later, 2, how, SMALL)[1], tmp_path)
    assert json.loads((tmp_path / "privacy.json").read_text())["epsilon"] == epsilon_of(*range(6), 2, 3, 4)
    monkeypatch.setattr(_jax_runs, "_LIVE", {})
    monkeypatch.setenv("NOISEPLAN_HOME", str(tmp_path))
    assert epsilon_spent(plan, end) == epsilon_of(*[*range(6)] * 2, 4, 5)
    assert epsilon_spent(plan, run(noise, noise.init(SMALL), 6, how, SMALL)[1]) == plan.epsilon


@pytest.mark.filterwarnings("ignore:This state is of step")
def test_the_first_state_counts_each_use_and_clean_resumes_count_nothing(monkeypatch, tmp_path):
    state = (noise := add_noise(plan := plan_of(AnyBatches(batch_size=4), 6, sigma=2.0))).init(SMALL)
    thrice = [noise.update(SMALL, state)[1] for _ in range(3)][-1]
    assert epsilon_spent(plan, thrice) == pytest.approx(certify([2.0] * 3, plan.sampling, 1e-5).epsilon)
    state = noise.init(SMALL)
    for _ in range(3):
        state = run(noise, state, 2, total=SMALL)[1]
        monkeypatch.setattr(_jax_runs, "_LIVE", {})
    monkeypatch.setenv("NOISEPLAN_HOME", str(tmp_path))
    assert epsilon_spent(plan, state) == plan.epsilon


@pytest.mark.filterwarnings("ignore:This state is of step")
def test_attempts_on_two_machines_are_both_counted_where_they_meet(monkeypatch, noiseplan_home, tmp_path):
    noise = add_noise(plan := plan_of(AnyBatches(batch_size=4), 6, sigma=2.0))
    early = run(noise, jax.jit(noise.init)(SMALL), 2, total=SMALL)[1]
    elsewhere = shutil.copytree(noiseplan_home, tmp_path / "elsewhere")
    for home, steps in [(noiseplan_home, 3), (elsewhere, 4)]:
        monkeypatch.setattr(_jax_runs, "_LIVE", {})
        monkeypatch.setenv("NOISEPLAN_HOME", str(home))
        end = run(noise, early, steps, total=SMALL)[1]
    monkeypatch.setattr(_jax_runs, "_LIVE", {})
    monkeypatch.setenv("NOISEPLAN_HOME", str(noiseplan_home))
    assert epsilon_spent(plan, end) == pytest.approx(certify([2.0] * 9, plan.sampling, 1e-5).epsilon)


def test_a_compiled_init_starts_a_new_run_each_time_and_its_state_can_be_mapped():
    init = jax.jit((chain := optax.chain(add_noise(plan_with(4)), optax.adam(1))).init)
    assert (init(SMALL)[0].plan != init(SMALL)[0].plan).any()
    assert optax.tree_utils.tree_map_params(chain, lambda x: x + 1, init(SMALL))[1][0].mu.all()


def test_add_noise_must_come_first_and_may_be_in_a_plain_wrapper():
    noise = add_noise(plan_with(1))
    for late in (optax.chain(optax.scale(9), noise), optax.named_chain(("a", optax.scale(9)), ("b", noise))):
        with pytest.raises(NoiseplanError, match="comes before add_noise"):
            late.update(SMALL, late.init(SMALL))
    wrapped = optax.inject_hyperparams(lambda rate: optax.chain(optax.flatten(noise), optax.sgd(rate)))(0.1)
    wrapped = optax.apply_if_finite(wrapped, 1)
    assert epsilon_spent(plan_with(1), wrapped.update(SMALL, wrapped.init(SMALL))[1]) > 0


@pytest.mark.parametrize("change", [{"steps_taken": 1}, {"steps_taken": 0}, {"version": 0}, {"version": 1}])
def test_a_damaged_state_is_refused(change):
    state = run(noise := add_noise(plan_with(4)), noise.init(SMALL), 3, total=SMALL)[1]
    with pytest.raises(NoiseplanError, match=r"damaged|another plan"):
        noise.update(SMALL, state._replace(**change))
