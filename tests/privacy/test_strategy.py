import numpy as np
import pytest

from noiseplan import NoiseplanError
from noiseplan.privacy.strategy import Strategy


def dense(diagonals):
    bands, steps = diagonals.shape
    matrix = np.zeros((steps, steps))
    for lag in range(bands):
        for column in range(steps - lag):
            matrix[column + lag, column] = diagonals[lag, column]
    return matrix / np.linalg.norm(matrix, axis=0)


@pytest.mark.parametrize(("bands", "steps"), [(1, 1), (1, 5), (3, 8), (6, 6), (7, 4)])
@pytest.mark.parametrize("toeplitz", [False, True])
def test_rows_and_matrix_match_a_dense_construction(bands, steps, toeplitz):
    diagonals = np.random.default_rng(0).normal(size=(bands, 1 if toeplitz else steps)) * np.ones(steps)
    diagonals[0] = np.abs(diagonals[0])
    strategy = Strategy.toeplitz(diagonals[:, 0], steps) if toeplitz else Strategy.banded(diagonals)
    expected = dense(diagonals)
    np.testing.assert_allclose(strategy.sparse().toarray(), expected, atol=1e-15)
    for step in range(steps):
        row = np.pad(expected[step, step::-1], (0, bands))[:bands]
        np.testing.assert_allclose(strategy.row(step), row, atol=1e-15)


def test_entries_below_the_matrix_are_ignored():
    assert Strategy.banded([[1, 1], [2, np.nan]]) == Strategy.banded([[1, 1], [2, 0]])


def test_a_long_toeplitz_strategy_stores_only_its_coefficients():
    strategy = Strategy.toeplitz(np.ones(10_000), 10_000_000)
    assert strategy.values.size == 10_000
    np.testing.assert_allclose(strategy.row(5_000_000), 0.01)
    with pytest.raises(NoiseplanError, match="a row at a time"):
        strategy.sparse()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Strategy.toeplitz([0, 1], 4), "diagonal must be positive"),
        (lambda: Strategy.banded([[1, -1]]), "diagonal must be positive"),
        (lambda: Strategy.toeplitz([1, np.nan], 4), "NaN"),
        (lambda: Strategy.banded([1, 1]), "2-D"),
        (lambda: Strategy.identity(0), "steps"),
        (lambda: Strategy.identity(3).row(3), "outside"),
        (lambda: Strategy.identity(3).row(-1), "outside"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(NoiseplanError, match=message):
        build()
