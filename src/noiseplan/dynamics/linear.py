"""Linear error dynamics, solved exactly."""

import numpy as np
from numpy.typing import ArrayLike

from noiseplan.allocate.model import Array
from noiseplan.dynamics.known_gains import KnownGains
from noiseplan.dynamics.subject import Subject
from noiseplan.errors import DivergenceError, NoiseplanError
from noiseplan.privacy import checks
from noiseplan.privacy.sampling import AnyBatches

SAMPLING = AnyBatches(batch_size=1)
"""A linear model has no records, so every step is charged."""


class Linear:
    """The error e' = A e + s n, from e = 0, where n has variance 1 / (2 charge). The objective is e^T W e.

    `transitions` holds an A for each step, all scalars or all square matrices; the first acts on zero.
    `scales` is s: a scalar or a matrix, or one for each step. `weight` is W, the identity by default.

    >>> round(Linear([0, 1 / 3]).error([1 / 4, 3 / 4]) * 9, 6)
    8.0
    """

    def __init__(
        self, transitions: ArrayLike, scales: ArrayLike = 1, weight: ArrayLike | None = None
    ) -> None:
        self._transitions = _finite("transitions", transitions)
        if self._transitions.ndim == 1:
            self._transitions = self._transitions[:, None, None]
        shape = self._transitions.shape
        if len(shape) != 3 or shape[1] != shape[2]:
            raise NoiseplanError(
                f"transitions needs a scalar or a square matrix for each step; its shape is {shape}."
            )
        steps, size = checks.step_count(shape[0]), shape[1]
        self._scales = _scales(_finite("scales", scales), steps, size)
        self._coefficients = np.empty(steps)
        form = _weight(_finite("weight", 1 if weight is None else weight), size)
        with np.errstate(over="ignore", invalid="ignore"):
            for step in reversed(range(steps)):
                scale, transition = self._scales[step], self._transitions[step]
                self._coefficients[step] = (
                    np.vdot(scale, form @ scale) if scale.ndim else scale**2 * form.trace()
                ) / 2
                form = transition.T @ form @ transition
        if not np.isfinite(self._coefficients).all():
            raise DivergenceError(
                "The linear model diverges: early noise overflows by the last step. Check transitions."
            )
        self._coefficients = self._coefficients.clip(min=0)

    def error(self, charges: ArrayLike) -> float:
        """The expected objective when each step has this zCDP charge."""
        given = checks.array("charges", charges)
        if given.shape != self._coefficients.shape or not np.all(given > 0):
            raise NoiseplanError(
                f"charges must be {len(self._coefficients):,} numbers above zero, one for each step."
            )
        return float((self._coefficients / given).sum())

    def _subject(self) -> Subject:
        steps, size, _ = self._transitions.shape
        gains = self._coefficients / SAMPLING.unit_charge
        exact = KnownGains(
            lambda: gains,
            rates=lambda: np.linalg.norm(self._scales.reshape(steps, -1), axis=1),
            retention=lambda: np.linalg.norm(self._transitions, axis=(1, 2)) / size**0.5,
            prior=lambda width: gains[:, None] ** 0.5,
            evidence="exact",
            measure="error",
        )
        return Subject(sampling=SAMPLING, steps=steps, unsimulated=exact)


def _finite(name: str, values: ArrayLike) -> Array:
    try:
        array = np.array(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise NoiseplanError(f"{name} must hold real numbers, in matrices of one shape: {error}") from error
    if not array.size or not np.isfinite(array).all():
        raise NoiseplanError(f"{name} is empty, or holds NaN or infinity.")
    return array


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
