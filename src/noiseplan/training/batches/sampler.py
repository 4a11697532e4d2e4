"""Draws the records of each step exactly as the plan's certificate assumes."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import binom

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling.base import Indices, Sampling
from noiseplan.training.noise.randomness import Randomness

RARELY = 1e-6
"""The chance that a step's physical batches are larger than was asked for."""


def check_length(sampling: Sampling, length: int, privacy_unit: str) -> None:
    fewest, most, in_words = sampling.dataset_sizes()
    if not fewest <= length <= most:
        unit = "user" if privacy_unit == "user" else "record"
        raise NoiseplanError(
            f"The dataset has {length:,} {unit}s, and the plan's {type(sampling).__name__} sampling needs "
            f"{in_words}. Pass the dataset that the plan was designed for, or design a plan for this one."
        )


def count_parts(sampling: Sampling, max_rows: int | None, ranks: int) -> int:
    """A step's physical batches on each rank. A loop shows their number, so it comes from the plan alone."""
    if not max_rows:
        return 1
    most_rows = sampling.batch_size / ranks
    if sampling.size_is_secret:
        most_records, rate = sampling.dataset_sizes()[1], sampling.size_law()[1]
        most_rows = binom.isf(RARELY, np.ceil(most_records / ranks), rate)
    return max(1, int(np.ceil(most_rows / max_rows)))


class Sampler:
    """A step's batch is a function of the step, so asking again never redraws it."""

    def __init__(
        self, plan: Plan, records: int, randomness: Randomness, assignment: ArrayLike | None = None
    ) -> None:
        sampling, separation = plan.sampling, plan.bands
        check_length(sampling, records, plan.privacy_unit)
        if assignment is None:
            assignment = sampling.assign(records, separation, randomness.stream("assignment"))
        elif not sampling.could_assign(np.asarray(assignment), records, separation):
            raise NoiseplanError(
                "The saved assignment (the order or groups of the records) does not fit this plan and "
                "dataset. Resume with the plan and the dataset that the run started with."
            )
        self._sampling, self._separation, self._randomness = sampling, separation, randomness
        self.records, self.assignment = records, np.asarray(assignment).astype(np.int64)
        self.assignment.flags.writeable = False
        self._groups = sampling.groups(self.assignment, separation) if self.assignment.size else None

    def batch(self, step: int) -> Indices:
        stream = self._randomness.stream("batch", step)
        if self._groups is None:
            return self._sampling.draw(self.records, self._separation, stream)
        group = self._groups[step % self._sampling.period(self._separation)]
        return group[self._sampling.draw(len(group), self._separation, stream)]
