"""Our banded optimiser against jax-privacy's, on equal workloads, each at its default effort.

python -m benchmarks.accuracy.strategies
"""

import jax
import numpy as np
from jax_privacy.matrix_factorization import banded, streaming_matrix

import noiseplan as npl
from benchmarks.common.results import print_table
from noiseplan.allocate.correlated.banded import Bands, optimise_bands
from noiseplan.allocate.correlated.fitting import ITERATIONS
from noiseplan.allocate.correlated.toeplitz import fit_coefficients, power_spectrum
from noiseplan.allocate.spending import Spending
from noiseplan.privacy.strategy import Strategy

CASES = [
    ("prefix sums", 600, 10),
    ("prefix sums", 600, 100),
    ("prefix sums", 128, 128),
    ("momentum and cool-down", 600, 16),
    ("momentum and cool-down", 300, 50),
]


def workload(name: str, steps: int) -> streaming_matrix.StreamingMatrix:
    if name == "prefix sums":
        return streaming_matrix.prefix_sum()
    rates = np.minimum(1, 4 - 4 * np.arange(steps) / steps)
    return streaming_matrix.momentum_sgd_matrix(0.9, jax.numpy.asarray(rates))


def ours(matrix: np.ndarray, bands: int) -> np.ndarray:
    """With the multipliers held equal, which is the problem that jax-privacy solves."""
    steps = len(matrix)
    spending = Spending(npl.FixedOrder(batch_size=1, records=bands), npl.Budget(rho=1), steps, 0.0, bands)
    coefficients = fit_coefficients(power_spectrum(matrix.T), bands)
    start = Bands(np.repeat(coefficients[:, None], steps, 1), np.ones(steps))
    found = optimise_bands(matrix.T @ matrix, spending, start, ITERATIONS, timed=False)
    return Strategy.banded(found.diagonals).sparse().toarray()


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    rows = []
    for name, steps, bands in CASES:
        streaming = workload(name, steps)
        matrix = np.asarray(streaming.materialize(steps))
        strategies = (
            ours(matrix, bands),
            np.asarray(banded.optimize(steps, bands=bands, A=streaming).materialize()),
        )
        mine, theirs = (np.sum((matrix @ np.linalg.inv(strategy)) ** 2) / steps for strategy in strategies)
        rows.append([name, steps, bands, f"{mine:.5g}", f"{theirs:.5g}", f"{mine / theirs - 1:+.2%}"])
    print_table(["Workload", "Steps", "Bands", "Ours", "jax-privacy", "Difference"], rows)


if __name__ == "__main__":
    main()
