import numpy as np
import pytest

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
