"""The matrix C that correlates noise across steps: the noise is clip * diag(sigma) C^-1 z."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from noiseplan.errors import NoiseplanError
from noiseplan.privacy import checks
from noiseplan.privacy.checks import Floats

MAX_STORED_ENTRIES = 20_000_000
MAX_SPARSE_ENTRIES = 200_000_000
NORM_TOLERANCE = 1e-13  # well inside the margin that certificates leave for round-off


@dataclass(frozen=True, eq=False)
class Strategy:
    """Lower triangular and banded, with unit-norm columns and a positive diagonal.

    Build one with `identity`, `banded` or `toeplitz`. The constructor takes the stored form, which it
    checks but never repairs: Toeplitz coefficients (1-D), or diagonals already normalised (2-D).
    """

    values: Floats = field(repr=False)
    steps: int
    bands: int = field(init=False)  # the width of C: columns this far apart share no row
    _norms: Floats = field(init=False, repr=False)  # of the first 1, 2, ... Toeplitz coefficients

    def __post_init__(self) -> None:
        steps = checks.step_count(self.steps)
        values = _entries(self.values, 1 if np.ndim(self.values) == 1 else 2)
        if values.ndim == 2:
            _check_columns(values, steps)
            norms = np.ones(1)
        else:
            norms = np.sqrt(np.cumsum(values.astype(np.longdouble) ** 2)).astype(np.float64)
        object.__setattr__(self, "values", checks.read_only(values))
        object.__setattr__(self, "steps", steps)
        object.__setattr__(self, "bands", len(values))
        object.__setattr__(self, "_norms", checks.read_only(norms))

    @classmethod
    def identity(cls, steps: int) -> Strategy:
        """Independent noise."""
        return cls(np.ones(1), steps)

    @classmethod
    def toeplitz(cls, coefficients: ArrayLike, steps: int) -> Strategy:
        """Every column holds the coefficients, cut off at the last step and then normalised."""
        return cls(_entries(coefficients, 1), steps)

    @classmethod
    def banded(cls, diagonals: ArrayLike) -> Strategy:
        """`diagonals[k, t]` is C[t + k, t] before its column is normalised; entries below C are ignored."""
        values = checks.array("The correlation", diagonals, 2)
        values[_below_matrix(*values.shape)] = 0
        values = _entries(values, 2)
        return cls(values / _column_norms(values), values.shape[1])

    @property
    def is_toeplitz(self) -> bool:
        return self.values.ndim == 1

    @property
    def memory(self) -> int:
        """How many earlier noise vectors a step needs."""
        return self.bands - 1

    def row(self, step: int) -> Floats:
        """C[t, t], C[t, t - 1], ... for t = step: `bands` entries, zero before the first column."""
        if not 0 <= step < self.steps:
            raise NoiseplanError(f"Step {step} is outside this plan, whose steps are 0 to {self.steps - 1}.")
        lags = np.arange(min(self.bands, step + 1))
        row = np.zeros(self.bands)
        row[lags] = self._at(lags, step - lags)
        return row

    def recurrence(self, step: int) -> tuple[Floats, float]:
        """The weights and the diagonal that `next_noise` takes at this step."""
        row = self.row(step)
        return np.roll(row[:0:-1], step), float(row[0])

    def slot(self, step: Any) -> Any:
        """The row of the history that keeps this step's noise."""
        return step % self.memory

    def sparse(self, steps: int | None = None) -> sparse.csr_array:
        """The rows and columns of so many first steps, or of all."""
        steps = steps or self.steps
        lags = range(min(self.bands, steps))
        if len(lags) * steps > MAX_SPARSE_ENTRIES:
            raise NoiseplanError(
                f"{self.bands:,} bands by {self.steps:,} steps is past the limit of {MAX_SPARSE_ENTRIES:,} "
                "entries for one matrix. Read it a row at a time, with plan.correlation.row(step)."
            )
        diagonals = [self._at(lag, np.arange(steps - lag)) for lag in lags]
        return sparse.diags_array(diagonals, offsets=[-lag for lag in lags], format="csr")

    def _at(self, lags: Any, columns: Any) -> Floats:
        if self.is_toeplitz:
            return self.values[lags] / self._norms[np.minimum(self.bands, self.steps - columns) - 1]
        return self.values[lags, columns]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Strategy):
            return NotImplemented
        return self.steps == other.steps and np.array_equal(self.values, other.values)

    def __hash__(self) -> int:
        return hash((self.steps, self.bands))

    def __reduce__(self) -> tuple[Any, ...]:
        return Strategy, (self.values, self.steps)  # a copied array would be writable again


def next_noise(
    white: Any, history: Any, weights: Any, diagonal: Any, subtract: Callable = lambda z, w, y: z - w @ y
) -> Any:
    """Solves one row of C y = z, in any framework's arrays. `subtract` may be replaced by a fused form."""
    noise = subtract(white, weights, history)
    noise /= diagonal
    return noise


def _entries(given: ArrayLike, ndim: int) -> Floats:
    values = checks.array("The correlation", given, ndim)
    if values.size > MAX_STORED_ENTRIES:
        raise NoiseplanError(
            f"The correlation has {values.size:,} entries, past the limit of {MAX_STORED_ENTRIES:,}. "
            "Use fewer bands, or the Toeplitz form."
        )
    if not np.all(np.abs(values) <= 1e100):
        raise NoiseplanError(
            "The correlation has an entry that is NaN or beyond 1e100. Design the plan again."
        )
    if not np.all(values[0] >= 1e-100):
        raise NoiseplanError("The correlation's diagonal must be positive, or noise cannot be drawn from it.")
    return values


def _below_matrix(bands: int, steps: int) -> Any:
    return np.arange(steps) >= steps - np.arange(bands)[:, None]


def _column_norms(diagonals: Floats) -> Floats:
    return np.sqrt(np.sum(diagonals**2, axis=0, dtype=np.longdouble)).astype(np.float64)


def _check_columns(diagonals: Floats, steps: int) -> None:
    if diagonals.shape[1] != steps or np.any(diagonals[_below_matrix(*diagonals.shape)]):
        raise NoiseplanError(f"The correlation's bands do not fit a matrix of {steps:,} steps.")
    norms = _column_norms(diagonals)
    worst = int(np.argmax(np.abs(norms - 1)))
    if abs(norms[worst] - 1) > NORM_TOLERANCE:
        raise NoiseplanError(
            f"Column {worst} of the correlation has norm {norms[worst]:.15g}; the certificate needs norm 1."
        )
