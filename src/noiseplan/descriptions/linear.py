"""Linear error dynamics, solved exactly."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from noiseplan.advice.optimizer.closed_form import KnownSensitivities
from noiseplan.allocate.response import Array
from noiseplan.arguments import validated
from noiseplan.descriptions.problem import Problem
from noiseplan.errors import DivergenceError, NoiseplanError
from noiseplan.privacy import checks
from noiseplan.privacy.sampling import AnyBatches

SAMPLING = AnyBatches(batch_size=1)
"""A linear model has no records, so every step is charged."""
MAX_CORRELATED_STEPS = 5_000


@validated("transitions", "scales", "weight", "probabilities", "covariance")
class Linear:
    """The error e' = A e + s n, from e = 0, where n has variance 1 / (2 charge). The objective is e^T W e.

    Args:
        transitions: An A for each step, all scalars or all square matrices. The first acts on zero.
        scales: s, as a scalar or a matrix, or one for each step.
        weight: W, the identity by default.
        probabilities: If given, each step lists the values that its A may take, and draws one independently.
        covariance: Of the noise across steps, before it is divided by sqrt(2 charge).

    Raises:
        NoiseplanError: If the shapes do not fit, or the error overflows.

    >>> round(Linear([0, 1 / 3]).error([1 / 4, 3 / 4]) * 9, 6)
    8.0
    >>> Linear([[0, 0], [-1, 1]], probabilities=[0.5, 0.5]).error([0.5, 0.5])
    2.0
    >>> round(Linear([0, 1], covariance=[[1, -0.5], [-0.5, 1]]).error([0.5, 0.5]), 6)
    1.0
    """

    def __init__(
        self,
        transitions: ArrayLike,
        scales: ArrayLike = 1,
        weight: ArrayLike | None = None,
        *,
        probabilities: ArrayLike | None = None,
        covariance: ArrayLike | None = None,
    ) -> None:
        self._transitions = _transitions(_finite("transitions", transitions), probabilities is not None)
        steps, outcomes, size, _ = self._transitions.shape
        chances = _finite("probabilities", [1] if probabilities is None else probabilities)
        self._probabilities = _probabilities(chances, checks.step_count(steps), outcomes)
        self._scales = _scales(_finite("scales", scales), steps, size)
        form = _weight(_finite("weight", 1 if weight is None else weight), size)
        across = None if covariance is None else _covariance(_finite("covariance", covariance), steps)
        with np.errstate(over="ignore", invalid="ignore"):
            terms = self._own_terms(form) if across is None else across * self._gram(form)
        if not np.isfinite(terms).all():
            raise DivergenceError(
                "The linear model diverges: early noise overflows by the last step. Check transitions."
            )
        self._terms = (terms.clip(min=0) if across is None else terms) / 2
        """One for each step, or with a covariance one for each pair of steps."""

    @validated("charges")
    def error(self, charges: ArrayLike) -> float:
        """The expected objective when each step has this zCDP charge."""
        given = checks.array("charges", charges)
        if len(given) != len(self._terms) or not np.all(given > 0):
            raise NoiseplanError(
                f"charges must be {len(self._terms):,} numbers above zero, one for each step."
            )
        if self._terms.ndim == 1:
            return float((self._terms / given).sum())
        return max(0.0, float(given**-0.5 @ self._terms @ given**-0.5))

    def _forms(self, form: Array) -> Iterator[tuple[int, Array]]:
        """From the last step back, the W that prices an error made in that step: E[A^T W A] of the next."""
        weighted = self._transitions * self._probabilities[..., None, None] ** 0.5
        stacked = weighted.reshape(len(weighted), -1, len(form))
        for step in reversed(range(len(weighted))):
            yield step, form
            form = stacked[step].T @ (form @ weighted[step]).reshape(-1, len(form))

    def _own_terms(self, weight: Array) -> Array:
        terms = np.empty(len(self._scales))
        for step, form in self._forms(weight):
            scale = self._scales[step]
            terms[step] = np.vdot(scale, form @ scale) if scale.ndim else scale**2 * form.trace()
        return terms

    def _gram(self, weight: Array) -> Array:
        """G. Between two steps only the earlier noise passes through A, so there the mean of A is right."""
        scales = self._scales if self._scales.ndim > 1 else self._scales[:, None, None] * np.eye(len(weight))
        gram, pulled = np.empty((len(scales), len(scales))), np.empty(scales.shape)
        for step, form in self._forms(weight):
            pulled[step] = form @ scales[step]
            gram[step, step:] = gram[step:, step] = np.tensordot(pulled[step:], scales[step])
            mean = np.tensordot(self._probabilities[step], self._transitions[step], 1)
            pulled[step:] = mean.T @ pulled[step:]
        return gram

    def _problem(self) -> Problem:
        if self._terms.ndim > 1:
            raise NoiseplanError(
                "A Linear with a covariance cannot be planned for: its certificate would hold for "
                "independent noise only, as later steps could reveal earlier noise. Compare charges with "
                '.error(), or use method="correlated" on a Recipe with FixedOrder or Poisson sampling.'
            )
        return Problem(sampling=SAMPLING, steps=len(self._terms), unsimulated=_Exact(self))


@dataclass
class _Exact(KnownSensitivities):
    linear: Linear
    evidence, measure = "exact", "error"

    @cached_property
    def sensitivities(self) -> Array:
        return self.linear._terms / SAMPLING.unit_charge

    def rates(self) -> Array:
        return np.linalg.norm(self.linear._scales.reshape(len(self.sensitivities), -1), axis=1)

    def retention(self) -> Array:
        chances, transitions = self.linear._probabilities, self.linear._transitions
        return np.sqrt(np.einsum("to,toij->t", chances, transitions**2) / transitions.shape[-1])


def _finite(name: str, values: ArrayLike) -> Array:
    with suppress(TypeError, ValueError, RuntimeError, OverflowError):
        given = checks.array(name, values) if isinstance(values, range) else np.asarray(values)
        # NumPy would read text and flags as numbers. Fractions come as objects.
        is_real = given.dtype.kind in "fiu" or all(isinstance(each, Real) for each in given.flat)
        if is_real and given.size and np.isfinite(array := given.astype(float)).all():
            return array
    raise NoiseplanError(
        f"{name} must hold real numbers, in matrices of one shape: not empty, NaN or infinite."
    )


def _transitions(given: Array, is_random: bool) -> Array:
    """As (steps, outcomes, size, size)."""
    each = given.shape[1 + is_random :]
    if given.ndim <= is_random or (each and (len(each) != 2 or each[0] != each[1])):
        needed = "a list of scalars or of square matrices" if is_random else "a scalar or a square matrix"
        remedy = "" if is_random else " To list the values of a random one, pass probabilities too."
        raise NoiseplanError(f"transitions needs {needed} for each step; its shape is {given.shape}.{remedy}")
    return given.reshape(len(given), -1, *(each or (1, 1)))


def _probabilities(chances: Array, steps: int, outcomes: int) -> Array:
    if chances.shape not in ((outcomes,), (steps, outcomes)):
        raise NoiseplanError(
            f"probabilities must have one entry for each of the {outcomes:,} values of a transition, or such "
            f"a row for each of the {steps:,} steps; its shape is {chances.shape}."
        )
    totals = chances.sum(-1, keepdims=True)
    if chances.min() < 0 or np.abs(totals - 1).max() > 1e-6:
        raise NoiseplanError("probabilities must not be negative, and must add up to 1 at each step.")
    return np.broadcast_to(chances / totals, (steps, outcomes))


def _covariance(covariance: Array, steps: int) -> Array | None:
    """None for the identity, which is the noise of a plan."""
    if steps > MAX_CORRELATED_STEPS:
        raise NoiseplanError(
            f"A covariance may cover up to {MAX_CORRELATED_STEPS:,} steps, and this model has {steps:,}."
        )
    if covariance.shape != (steps, steps):
        raise NoiseplanError(
            f"covariance must be {steps:,} by {steps:,}, across steps; its shape is {covariance.shape}. "
            "For a covariance across coordinates, pass its Cholesky factor as scales."
        )
    slack = 1e-9 * np.abs(covariance).max()
    if np.abs(covariance - covariance.T).max() > slack or np.linalg.eigvalsh(covariance)[0] < -slack:
        raise NoiseplanError("covariance must be symmetric and positive semidefinite, or no noise has it.")
    return None if np.array_equal(covariance, np.eye(steps)) else covariance


def _scales(scales: Array, steps: int, size: int) -> Array:
    each = scales.shape[-2:] if scales.ndim > 1 else ()
    if scales.shape not in (each, (steps, *each)) or (each and each[0] != size):
        raise NoiseplanError(
            f"scales must be a scalar or a matrix of {size} rows, or one for each of the {steps:,} steps; "
            f"its shape is {scales.shape}."
        )
    return np.broadcast_to(scales, (steps, *each))


def _weight(weight: Array, size: int) -> Array:
    if weight.shape not in ((), (size, size)):
        raise NoiseplanError(
            f"weight must be a scalar or a {size} by {size} matrix; its shape is {weight.shape}."
        )
    form = (weight + weight.T) / 2 if weight.ndim else weight * np.eye(size)
    if np.linalg.eigvalsh(form)[0] < -1e-10 * np.abs(form).max():
        raise NoiseplanError("weight must be positive semidefinite, or more noise would lower the error.")
    return form
