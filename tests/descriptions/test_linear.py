import itertools

import numpy as np
import pytest
from scipy import linalg
from scipy.optimize import minimize

import noiseplan as npl

ONE = npl.Budget(rho=1)
SOLVERS = ["linearized", "pb-amd", "nonlinear", "auto"]


def two_steps(factor):
    return npl.Linear([0, factor])


def eighty_steps():
    t = np.arange(80)
    return npl.Linear(0.91 + 0.055 * np.sin(2 * np.pi * (t + 1) / 80), 0.035 + 0.02 * (t / 79) ** 2)


@pytest.mark.parametrize(
    ("charges", "error"), [((1 / 2, 1 / 2), 10 / 9), ((1 / 10, 9 / 10), 10 / 9), ((1 / 4, 3 / 4), 8 / 9)]
)
def test_two_step_errors(charges, error):
    assert two_steps(1 / 3).error(charges) == pytest.approx(error, rel=1e-12)


def test_two_step_coefficients():
    assert two_steps(1 / 3).error([1, np.inf]) == pytest.approx(1 / 18)
    assert two_steps(1 / 3).error([np.inf, 1]) == pytest.approx(1 / 2)


@pytest.mark.parametrize("method", SOLVERS)
def test_two_step_optimum_has_equal_marginals(method):
    plan = npl.design(two_steps(1 / 3), ONE, method, floor=1 / 10)
    assert plan.charges == pytest.approx([1 / 4, 3 / 4], rel=1e-6)
    assert 1 / (2 * plan.charges) == pytest.approx([2, 2 / 3], rel=1e-6)
    assert np.array([1 / 18, 1 / 2]) / plan.charges**2 == pytest.approx([8 / 9, 8 / 9], rel=1e-5)
    assert plan.notes.gain.estimate == pytest.approx(1 / 5)
    assert plan.rho == pytest.approx(1)


@pytest.mark.parametrize("method", SOLVERS)
@pytest.mark.parametrize(
    ("factor", "first"), [(0.5, 1 / 3), (-0.5, 1 / 3), (1, 1 / 2), (4, 4 / 5), (0, 1 / 10)]
)
def test_charges_follow_the_factor_down_to_the_floor(method, factor, first):
    plan = npl.design(two_steps(factor), ONE, method, floor=1 / 10)
    assert plan.charges == pytest.approx([first, 1 - first], rel=1e-6)


def test_a_plan_for_the_wrong_dynamics_is_a_third_worse_under_the_same_certificate():
    fitted, uniform = (npl.design(two_steps(1 / 3), ONE, method) for method in ("linearized", "uniform"))
    assert two_steps(1).error(fitted.charges) == pytest.approx(8 / 3)
    assert two_steps(1).error(uniform.charges) == pytest.approx(2)
    assert fitted.rho == pytest.approx(uniform.rho)


@pytest.mark.parametrize("method", SOLVERS)
def test_eighty_steps(method):
    plan = npl.design(eighty_steps(), ONE, method, floor=1e-3)
    assert eighty_steps().error(plan.charges) == pytest.approx(0.108541963690, abs=1e-11)
    assert np.isclose(plan.charges, 1e-3, rtol=1e-9, atol=0).sum() == 47


def test_auto_keeps_uniform_where_it_is_the_optimum():
    plan = npl.design(npl.Linear(np.ones(7)), ONE)
    assert plan.notes.method == "uniform"
    assert "Uniform is as good" in plan.notes.verdict


def test_matrices_agree_with_the_forward_covariance():
    rng = np.random.default_rng(0)
    transitions, scales, root = (
        rng.normal(size=(6, 3, 3)) / 2,
        rng.normal(size=(6, 3, 2)),
        rng.normal(size=(3, 3)),
    )
    charges, covariance = rng.uniform(0.1, 1, 6), np.zeros((3, 3))
    for transition, scale, charge in zip(transitions, scales, charges, strict=True):
        covariance = transition @ covariance @ transition.T + scale @ scale.T / (2 * charge)
    error = npl.Linear(transitions, scales, root @ root.T).error(charges)
    assert error == pytest.approx(np.trace(root @ root.T @ covariance))


def test_scalar_scales_and_weights_act_as_multiples_of_the_identity():
    transitions, charges = np.random.default_rng(1).normal(size=(4, 2, 2)), [1, 2, 3, 4]
    assert npl.Linear(transitions, 3, 5).error(charges) == pytest.approx(
        npl.Linear(transitions, 3 * np.eye(2), 5 * np.eye(2)).error(charges)
    )


def test_a_selection_charge_comes_out_of_training():
    plan = npl.design(two_steps(1 / 3), npl.Budget(rho=1, selection_rho=0.2))
    assert plan.charges == pytest.approx([0.2, 0.6])
    assert plan.rho == pytest.approx(1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([],), "empty"),
        (([1, np.nan],), "NaN"),
        ((np.ones((3, 2)),), "square matrix"),
        (([np.eye(2), np.eye(3)],), "one shape"),
        (([1, 1], [1, 2, 3]), "scales"),
        (([np.eye(2)], 1, np.eye(3)), "weight"),
        (([np.eye(2)], 1, np.diag([1, -1])), "semidefinite"),
        ((np.full(2000, 10.0),), "diverges"),
    ],
)
def test_bad_models(arguments, cause):
    with pytest.raises(npl.NoiseplanError, match=cause):
        npl.Linear(*arguments)


@pytest.mark.parametrize("charges", [[1], [1, 0], [1, -1], [1, np.nan]])
def test_bad_charges(charges):
    with pytest.raises(npl.NoiseplanError, match="charges"):
        two_steps(1).error(charges)


def random_parts(seed, steps=4, size=2):
    """Transitions with three values, their probabilities, scales, a weight and a covariance."""
    rng = np.random.default_rng(seed)
    transitions = rng.normal(size=(steps, 1, size, size)) / 2 + rng.normal(size=(steps, 3, size, size)) / 3
    weight, covariance = (root @ root.T for root in (rng.normal(size=(n, n)) for n in (size, steps)))
    return transitions, rng.dirichlet([3, 3, 3], steps), rng.normal(size=(steps, size, 3)), weight, covariance


@pytest.mark.parametrize("correlated", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_random_transitions_agree_with_a_simulation(seed, correlated):
    transitions, chances, scales, weight, covariance = random_parts(seed)
    covariance = covariance if correlated else np.eye(4)
    rng, paths, charges = np.random.default_rng(9), 100_000, np.array([0.1, 0.4, 0.2, 0.3])
    noise, errors = rng.multivariate_normal(np.zeros(4), covariance, (paths, 3)), np.zeros((paths, 2, 1))
    for step in range(4):
        drawn = transitions[step, rng.choice(3, paths, p=chances[step])]
        errors = drawn @ errors + scales[step] @ noise[..., step, None] / np.sqrt(2 * charges[step])
    values = (errors * (weight @ errors)).sum((1, 2))
    model = npl.Linear(transitions, scales, weight, probabilities=chances, covariance=covariance)
    assert model.error(charges) == pytest.approx(values.mean(), abs=4 * values.std() / paths**0.5)


@pytest.mark.parametrize("scalar_scales", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_random_transitions_and_a_covariance_agree_with_every_history_written_out(seed, scalar_scales):
    transitions, chances, scales, weight, covariance = random_parts(seed)
    scales = scales[:, 0, 0] if scalar_scales else scales
    blocks = [scale * np.eye(2) for scale in scales] if scalar_scales else scales
    charges, expected = np.array([0.1, 0.4, 0.2, 0.3]), 0
    joint = np.kron(covariance / np.sqrt(4 * np.outer(charges, charges)), np.eye(blocks[0].shape[1]))
    for history in itertools.product(range(3), repeat=4):
        response = np.zeros((2, 0))
        for step, outcome in enumerate(history):
            response = np.hstack([transitions[step, outcome] @ response, blocks[step]])
        expected += chances[range(4), history].prod() * np.trace(weight @ response @ joint @ response.T)
    model = npl.Linear(transitions, scales, weight, probabilities=chances, covariance=covariance)
    assert model.error(charges) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("method", [*SOLVERS, "decay"])
def test_a_random_factor_counts_by_its_mean_square_and_not_its_mean(method):
    model = npl.Linear([[0, 0], [0, 1]], probabilities=[8 / 9, 1 / 9])
    plan = npl.design(model, ONE, method)
    assert plan.charges == pytest.approx([1 / 4, 3 / 4], rel=1e-6)
    assert model.error(plan.charges) == pytest.approx(8 / 9)
    assert model.error(npl.design(two_steps(1 / 9), ONE).charges) == pytest.approx(10 / 9)


def test_a_general_solver_cannot_improve_on_a_plan_for_random_matrices():
    transitions, chances, scales, weight, _ = random_parts(0)
    model = npl.Linear(transitions, scales, weight, probabilities=chances)
    general = minimize(lambda logits: model.error(np.exp(logits) / np.exp(logits).sum()), np.zeros(4))
    assert model.error(npl.design(model, ONE).charges) == pytest.approx(general.fun, rel=1e-8)


def test_a_covariance_across_coordinates_enters_through_the_scales():
    covariance, weight = np.array([[2, -1], [-1, 3]]), np.array([[1, 0.5], [0.5, 1]])
    model = npl.Linear([np.eye(2)], linalg.cholesky(covariance, lower=True), weight)
    assert model.error([1 / 2]) == pytest.approx(4)


def test_only_the_noise_that_a_plan_certifies_can_be_planned_for():
    assert npl.design(npl.Linear([0, 1 / 3], covariance=np.eye(2)), ONE).charges[0] == pytest.approx(1 / 4)
    cancelling = npl.Linear([0, 1], covariance=[[1, -1], [-1, 1]])
    assert cancelling.error([1 / 2, 1 / 2]) == pytest.approx(0)
    for model in (cancelling, [two_steps(1), cancelling], npl.Linear([0, 1], covariance=np.eye(2) / 2)):
        with pytest.raises(npl.NoiseplanError, match="independent noise only"):
            npl.design(model, ONE)


@pytest.mark.parametrize(
    ("transitions", "keywords", "cause"),
    [
        ([1, 1], {"probabilities": [1]}, "a list of scalars"),
        (np.ones((2, 2, 2)), {"probabilities": [0.5, 0.5]}, "a list of scalars"),
        (np.ones((3, 2)), {"probabilities": [0.5, 0.25, 0.25]}, "each of the 2 values"),
        (np.ones((3, 2)), {"probabilities": [0.5, 0.6]}, "add up to 1"),
        (np.ones((3, 2)), {"probabilities": [1.5, -0.5]}, "negative"),
        (np.ones((3, 2)), {"probabilities": [1, np.nan]}, "NaN"),
        (np.tile([-10, 10], (2000, 1)), {"probabilities": [0.5, 0.5]}, "diverges"),
        ([1, 1], {"covariance": np.eye(3)}, "2 by 2"),
        ([1, 1], {"covariance": [[1, 0.5], [0, 1]]}, "symmetric"),
        ([1, 1], {"covariance": [[1, 2], [2, 1]]}, "semidefinite"),
        (np.full(200, 100.0), {"covariance": np.ones((200, 200))}, "diverges"),
        (np.ones(5001), {"covariance": 1}, "up to 5,000 steps"),
    ],
)
def test_bad_randomness(transitions, keywords, cause):
    with pytest.raises(npl.NoiseplanError, match=cause):
        npl.Linear(transitions, **keywords)
