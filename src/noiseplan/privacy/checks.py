"""Checks on privacy parameters. Each comparison is written so that NaN fails it."""

from contextlib import suppress
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

from noiseplan.arguments import Count, Must, NonNegative, Positive, checked
from noiseplan.errors import NoiseplanError

Floats = NDArray[np.float64]

MAX_STEPS = 10_000_000
MIN_MULTIPLIER, MAX_MULTIPLIER = 1e-4, 1e12

Delta = Annotated[
    Positive,
    Field(ge=1e-300, lt=1),
    Must("at least 1e-300 and below 1 (a usual choice is below 1 / records)"),
]
SelectionRho = Annotated[NonNegative, Field(le=1e9), Must("a number from 0 up to the limit of 1e9")]


def step_count(value: object) -> int:
    steps = checked("steps", value, Count)
    if steps > MAX_STEPS:
        raise NoiseplanError(f"{steps:,} steps is past the limit of {MAX_STEPS:,}. Use a shorter run.")
    return steps


def delta(value: object) -> float:
    return checked("delta", value, Delta)


def probabilities(name: str, values: object) -> Floats:
    """Of a number or a list of numbers, with as many axes."""
    with suppress(TypeError, ValueError, RuntimeError):
        given = np.asarray(values)
        if given.dtype.kind in "fiu" and given.ndim <= 1 and np.all((given >= 0) & (given <= 1)):
            return given.astype(np.float64)
    raise NoiseplanError(f"{name} must be a number from 0 to 1, such as 0.01 for 1%, not {values!r:.60}.")


def array(name: str, values: ArrayLike, ndim: int = 1) -> Floats:
    """A float64 copy, so that the caller cannot change it after it is certified."""
    if isinstance(values, range) and values[MAX_STEPS:]:  # NumPy would try to hold it all.
        raise NoiseplanError(f"{name} is past the limit of {MAX_STEPS:,} numbers. Use a shorter run.")
    try:
        given = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise NoiseplanError(f"{name} must be an array of numbers: {error}") from error
    if given.dtype.kind not in "fiu":
        raise NoiseplanError(f"{name} must be a list or an array of real numbers, not {values!r:.60}.")
    if given.ndim != ndim or given.size == 0:
        raise NoiseplanError(f"{name} must be a non-empty {ndim}-D array; its shape is {given.shape}.")
    return np.array(given, dtype=np.float64, order="C")


def multipliers(values: ArrayLike) -> Floats:
    """A copy that cannot be written to."""
    sigmas = array("noise_multipliers", values)
    step_count(len(sigmas))
    bad = np.flatnonzero(~((sigmas >= MIN_MULTIPLIER) & (sigmas <= MAX_MULTIPLIER)))
    if bad.size:
        raise NoiseplanError(
            f"The noise multiplier of step {bad[0]} (counting from 0) is {sigmas[bad[0]]:g}. "
            f"Each must be between {MIN_MULTIPLIER:g} and {MAX_MULTIPLIER:g}."
        )
    return read_only(sigmas)


def read_only(values: Floats) -> Floats:
    """A copy backed by bytes: unlike a cleared `writeable` flag, this cannot be switched back."""
    return np.frombuffer(values.tobytes()).reshape(values.shape)
