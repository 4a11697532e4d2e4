"""Every band entry and every charge, optimised together against a dense G. For short runs."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import blas, lapack
from scipy.optimize import minimize

from noiseplan.allocate.response import Array
from noiseplan.allocate.spending import Spending

LEAST_DIAGONAL = 1e-3
LOGIT_SCALE = 2.0


@dataclass(frozen=True)
class Bands:
    diagonals: Array
    """(bands, steps): entry [k, t] is C[t + k, t]."""
    charges: Array


class BandedError:
    """log tr(G S S^T) for S = diag(charges^-1/2) C^-1, with its gradient in unconstrained variables.

    The variables are C's entries before its columns are normalised, then one logit for each step that
    shares out what the step's group may spend above the floor.
    """

    def __init__(self, gram: Array, spending: Spending, bands: int, fixed_charges: Array | None) -> None:
        self._gram, self._spending, self._fixed = np.asfortranarray(gram), spending, fixed_charges
        self._shape = bands, len(gram)
        self.lags, self.columns = np.nonzero(np.arange(bands)[:, None] + np.arange(len(gram)) < len(gram))
        self._spare = spending.group_total - spending.least_cost * spending.group_sums(np.ones(len(gram)))
        self.column_errors = np.ones(len(gram))

    def pack(self, bands: Bands) -> Array:
        entries = bands.diagonals[self.lags, self.columns]
        above = self._spending.cost(bands.charges) - self._spending.least_cost
        logits = np.log(np.maximum(above, 1e-6 * self._spending.group_total / len(above)))
        return np.concatenate([entries / self._by_column(entries**2) ** 0.5, logits - logits.max()])

    def unpack(self, point: Array) -> Bands:
        entries, _, _, charges = self._constrained(point)
        diagonals = np.zeros(self._shape)
        diagonals[self.lags, self.columns] = entries
        return Bands(diagonals, charges)

    def __call__(self, point: Array) -> tuple[float, Array]:
        entries, norms, shares, charges = self._constrained(point)
        places = self.columns + self.lags, self.columns
        matrix = np.zeros_like(self._gram)
        matrix[places] = entries
        inverse = lapack.dtrtri(matrix, lower=1, overwrite_c=1)[0]
        scaled = self._gram * np.outer(charges**-0.5, charges**-0.5).T
        weighted = blas.dtrmm(1.0, inverse, scaled, side=1, lower=1, overwrite_b=1)
        by_step = np.einsum("ij,ij->i", weighted, inverse)
        if not 0 < (error := by_step.sum()) < np.inf:
            return 1e3, np.zeros_like(point)
        pulled = blas.dtrmm(1.0, inverse, weighted, lower=1, trans_a=1, overwrite_b=1)
        self.column_errors = pulled.diagonal() / error
        to_matrix = blas.dtrmm(-2 / error, inverse, pulled, side=1, lower=1, trans_a=1, overwrite_b=1)
        to_entries = to_matrix[places]
        to_entries = (to_entries - entries * self._by_column(entries * to_entries)) / norms
        marginal = self._spending.marginal_cost(charges)
        to_logits = -by_step * self._spare * shares / (error * charges * marginal)
        to_logits -= shares * self._spending.group_sums(to_logits)
        return np.log(error), np.concatenate([to_entries, to_logits * (self._fixed is None)])

    def _constrained(self, point: Array) -> tuple[Array, Array, Array, Array]:
        steps, spending = self._shape[1], self._spending
        entries = point[:-steps].copy()
        entries[:steps] = np.maximum(entries[:steps], LEAST_DIAGONAL)
        norms = self._by_column(entries**2) ** 0.5
        shares = np.exp(np.clip(point[-steps:], -100, 100))
        shares /= spending.group_sums(shares)
        costs = spending.least_cost + self._spare * shares
        charges = spending.bought(costs) if self._fixed is None else self._fixed
        return entries / norms, norms, shares, charges

    def _by_column(self, values: Array) -> Array:
        return np.asarray(np.bincount(self.columns, values), float)[self.columns]


def optimise_bands(
    gram: Array, spending: Spending, start: Bands, iterations: int, timed: bool = True
) -> Bands:
    """Lower the error from `start`. Unless `timed`, the charges stay as they are."""
    error = BandedError(gram, spending, len(start.diagonals), None if timed else start.charges)
    origin = error.pack(start)
    error(origin)
    # Steps differ by orders of magnitude in how much they matter, so each gets a scale of its own.
    scales = (np.maximum(error.column_errors, 0) * len(gram) + 0.05) ** -0.5
    scales = np.concatenate([scales[error.columns], LOGIT_SCALE * scales])

    def scaled(move: Array) -> tuple[float, Array]:
        value, gradient = error(origin + scales * move)
        return value, scales * gradient

    options = {"maxiter": iterations, "maxcor": 5, "ftol": 1e-9, "gtol": 0}
    found = minimize(scaled, np.zeros_like(origin), jac=True, method="L-BFGS-B", options=options)
    return error.unpack(origin + scales * found.x)
