"""The propagation check: what real noise in windows of a run does, beside what the derivative predicts.

Pickled studies name this module, so its classes must stay here.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from noiseplan.allocate.response import Array, Noise, Paths, Response, Simulated
from noiseplan.allocate.selection.intervals import student
from noiseplan.errors import DivergenceError

WINDOWS = 4
MOST_REGRET = 0.05
"""The linear model holds if timing fitted to it leaves at most this much more error than measured timing,"""
MOST_MISMATCH = 3.0
"""and its total is within this factor. A few probes know the proportions much better than the total."""
NEGLIGIBLE = 1e-3
"""A window's share of the error, below which its exact size cannot matter."""


@dataclass(frozen=True)
class Window:
    """The final error that the noise of steps `start` to `stop - 1` causes. `low` to `high` is 95%."""

    start: int
    stop: int
    predicted: float
    measured: float
    low: float
    high: float


@dataclass(frozen=True)
class PropagationCheck:
    windows: tuple[Window, ...]
    gains: Array
    """The sensitivities, under the name that saved studies hold. Infinite where the derivative overflows."""
    holds: bool
    verdict: str


def check_propagation(
    response: Response, noise: Noise, paths: Paths, sensitivities: Array | None = None
) -> PropagationCheck | None:
    """For independent `noise`, on at least two paths. None for a response that simulates nothing."""
    if not isinstance(response, Simulated):
        return None
    if sensitivities is None:
        try:
            sensitivities = response.propagation(noise, paths).sensitivities.mean(0)
        except DivergenceError:
            sensitivities = np.full(response.steps, np.inf)
    edges = np.unique(np.linspace(0, response.steps, WINDOWS + 1).round().astype(int)).tolist()
    spans = [range(*pair) for pair in pairwise(edges)]
    samples = response.injected(noise, paths, spans)
    predicted, measured = np.add.reduceat(sensitivities * noise.multipliers**2, edges[:-1]), samples.mean(0)
    with np.errstate(invalid="ignore"):
        intervals = [student(column[:, None]) for column in samples.T]
    windows = tuple(
        Window(span.start, span.stop, expected, found.mean, found.low, found.high)
        for span, expected, found in zip(spans, predicted.tolist(), intervals, strict=True)
    )
    return PropagationCheck(windows, sensitivities, *_judge(predicted, measured, np.diff(edges)))


def measured_sensitivities(check: PropagationCheck, noise: Noise, assumed: Array) -> Array | None:
    """They follow the `assumed` ones from step to step, and the measured errors from window to window."""
    measured = np.array([window.measured for window in check.windows])
    if not (np.isfinite(measured).all() and assumed.any()):
        return None
    if measured.max() <= 0:
        return assumed
    expected = np.add.reduceat(assumed * noise.multipliers**2, [window.start for window in check.windows])
    middles = [(window.start + window.stop - 1) / 2 for window in check.windows]
    corrections = np.log(_shares(measured) / _shares(expected))
    return assumed * np.exp(np.interp(np.arange(len(assumed)), middles, corrections))


def _judge(predicted: Array, measured: Array, lengths: Array) -> tuple[bool, str]:
    if not np.isfinite(measured).all():
        return False, "The linear model fails: runs with real noise diverge."
    if not np.isfinite(predicted).all():
        return False, "The linear model fails: the run's derivative overflows."
    if min(predicted.max(), measured.sum()) <= 0:
        if predicted.any() or measured.any():
            return False, "The linear model is unconfirmed: only it, or only the real noise, shows an error."
        return True, "The linear model holds: noise causes no error here."
    ratio, true = measured.sum() / predicted.sum(), _shares(measured)
    charges = np.sqrt(_shares(predicted) / lengths)
    regret = (true / charges).sum() * (charges @ lengths) / np.sqrt(true * lengths).sum() ** 2 - 1
    holds = bool(regret <= MOST_REGRET and 1 / MOST_MISMATCH <= ratio <= MOST_MISMATCH)
    return holds, (
        f"The linear model {'holds' if holds else 'fails'}: real noise causes {ratio:.2g} times the "
        f"predicted error, and timing fitted to the prediction leaves {max(regret, 0):.1%} more than "
        "timing fitted to the measurement."
    )


def _shares(errors: Array) -> Array:
    return np.maximum(errors / errors.clip(min=0).sum(), NEGLIGIBLE)
