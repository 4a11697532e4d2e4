"""What a run has really spent, if it stopped early or took some steps twice.

The proof is under "Repeated steps" in docs/ledger.md.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from noiseplan.privacy.checks import MAX_MULTIPLIER
from noiseplan.privacy.runs import Run


class Attempt(NamedTuple):
    """The steps that one process released, from a new start or from a checkpoint: `range(start, end)`."""

    start: int
    end: int


def repeated_steps(attempts: Sequence[Attempt]) -> int:
    return sum(end - start for start, end in attempts) - max((end for _, end in attempts), default=0)


def run_of(planned: Run, attempts: Sequence[Attempt]) -> Run:
    """One run that bounds all the attempts together."""
    # Correlated noise spreads a step over the next releases. An attempt that forks there shows it once more.
    showings, reached = np.ones(max((end for _, end in attempts), default=0)), 0
    for start, end in (taken := sorted(each for each in attempts if each.end > each.start)):
        if start < reached:
            showings[max(0, start - planned.bands + 1) : start] += 1
        reached = max(reached, end)
    sigmas = planned.sigmas[: len(showings)] / np.sqrt(showings)
    period = planned.sampling.period(planned.bands)
    joined = np.empty(0)
    for start, end in taken:
        unused = np.full((start - len(joined)) % period, np.inf)  # keeps each step in its own group
        joined = np.concatenate([joined, unused, sigmas[start:end]])
    joined = joined if taken else np.array([MAX_MULTIPLIER])
    return replace(planned, sigmas=joined, repeated_steps=repeated_steps(taken))
