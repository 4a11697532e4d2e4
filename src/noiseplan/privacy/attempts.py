"""What a run has really spent, if it stopped early or took some steps twice.

The proof is under "Repeated steps" in docs/ledger.md.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from noiseplan.privacy.checks import MAX_MULTIPLIER, Floats
from noiseplan.privacy.runs import Run
from noiseplan.privacy.sampling.base import Indices


class Attempt(NamedTuple):
    """The steps that one process released, from a new start or from a checkpoint: `range(start, end)`."""

    start: int
    end: int


def repeated_steps(attempts: Sequence[Attempt]) -> int:
    return sum(end - start for start, end in attempts) - max((end for _, end in attempts), default=0)


def run_of(planned: Run, attempts: Sequence[Attempt]) -> Run:
    """One run that bounds all the attempts together."""
    steps, sigmas = _joined(planned, attempts)
    sigmas = sigmas if len(steps) else np.array([MAX_MULTIPLIER])
    return replace(planned, sigmas=sigmas, repeated_steps=repeated_steps(attempts))


def run_beyond(planned: Run, attempts: Sequence[Attempt]) -> Run:
    """One run that bounds all the attempts, if it is composed with the planned one."""
    steps, sigmas = _joined(planned, attempts)
    is_planned = np.zeros(len(steps), bool)
    is_planned[np.unique(steps, return_index=True)[1]] = True
    is_planned &= sigmas == planned.sigmas[steps]
    period = planned.sampling.period(planned.bands)
    # A column for each group, less the rows in which no group has anything.
    rows = np.pad(np.where(is_planned, np.inf, sigmas), (0, -len(steps) % period), constant_values=np.inf)
    rows = rows.reshape(-1, period)
    sigmas = rows[np.isfinite(rows).any(1)].ravel().clip(max=MAX_MULTIPLIER)
    return replace(planned, sigmas=sigmas, selection_rho=0.0, count_is_public=False, omitted_runs=0)


def _joined(planned: Run, attempts: Sequence[Attempt]) -> tuple[Indices, Floats]:
    """The attempts' steps, laid end to end, and what each is charged at. A gap is step -1, and is free."""
    # Correlated noise spreads a step over the next releases. An attempt that forks there shows it once more.
    showings, reached = np.ones(max((end for _, end in attempts), default=0)), 0
    for start, end in (taken := sorted(each for each in attempts if each.end > each.start)):
        if start < reached:
            showings[max(0, start - planned.bands + 1) : start] += 1
        reached = max(reached, end)
    period, steps = planned.sampling.period(planned.bands), np.empty(0, np.int64)
    for start, end in taken:
        gap = np.full((start - len(steps)) % period, -1)  # keeps each step in its own group
        steps = np.concatenate([steps, gap, np.arange(start, end)])
    return steps, np.where(steps < 0, np.inf, planned.sigmas[steps] / np.sqrt(showings[steps]))
