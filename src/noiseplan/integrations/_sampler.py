"""Draws the records of each step exactly as the plan's certificate assumes."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from noiseplan.errors import NoiseplanError
from noiseplan.integrations._randomness import Randomness
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import FixedOrder, Poisson

Indices = NDArray[np.int64]

# Under Poisson sampling `records` may be a rounded or noised count. Further off, it is another dataset.
RECORDS_TOLERANCE = 0.25


class Sampler:
    """A step's batch is a function of the step, so asking again never redraws it.

    `assignment` is the part of the sampling that must last for the whole run: the order under FixedOrder,
    each record's group under Poisson with several bands, and otherwise nothing.
    """

    def __init__(
        self, plan: Plan, records: int, randomness: Randomness, assignment: ArrayLike | None = None
    ) -> None:
        _check_records(plan, records)
        self._plan, self._randomness = plan, randomness
        self.records = records
        self.assignment = self._assign() if assignment is None else self._checked(np.asarray(assignment))
        self.assignment.flags.writeable = False
        if self._has_groups:
            ends = np.cumsum(np.bincount(self.assignment, minlength=plan.bands))
            self._groups = np.split(np.argsort(self.assignment, kind="stable"), ends[:-1])

    @property
    def _has_groups(self) -> bool:
        return isinstance(self._plan.sampling, Poisson) and self._plan.bands > 1

    def batch(self, step: int) -> Indices:
        sampling, bands = self._plan.sampling, self._plan.bands
        if isinstance(sampling, FixedOrder):
            start = step % sampling.period(bands) * sampling.batch_size
            return self.assignment[start : start + sampling.batch_size].copy()
        stream = self._randomness.stream("batch", step)
        if not isinstance(sampling, Poisson):
            return stream.choice(self.records, sampling.batch_size, replace=False)
        group = self._groups[step % bands] if self._has_groups else None
        candidates = self.records if group is None else len(group)
        # A binomial count, then a uniform subset: the law of one coin for each record, at a batch's cost.
        count = stream.binomial(candidates, bands * sampling.batch_size / sampling.records)
        chosen = stream.choice(candidates, count, replace=False)
        return chosen if group is None else group[chosen]

    def _assign(self) -> Indices:
        stream = self._randomness.stream("assignment")
        if isinstance(self._plan.sampling, FixedOrder):
            return stream.permutation(self.records)
        return stream.integers(self._plan.bands, size=self.records if self._has_groups else 0)

    def _checked(self, assignment: NDArray[np.generic]) -> Indices:
        if isinstance(self._plan.sampling, FixedOrder):
            fits = assignment.ndim == 1 and np.array_equal(np.sort(assignment), np.arange(self.records))
        elif self._has_groups:
            fits = assignment.shape == (self.records,) and set(np.unique(assignment)) <= set(
                range(self._plan.bands)
            )
        else:
            fits = assignment.shape == (0,)
        if not fits:
            raise NoiseplanError(
                "The saved order or groups of the records do not fit this plan and dataset. "
                "Resume with the plan and the dataset that the run started with."
            )
        return assignment.astype(np.int64)


def _check_records(plan: Plan, records: int) -> None:
    sampling = plan.sampling
    if isinstance(sampling, FixedOrder):
        fits, expected = records == sampling.records, f"exactly {sampling.records:,}"
    elif isinstance(sampling, Poisson):
        slack = max(RECORDS_TOLERANCE * sampling.records, 1)
        fits = records > 0 and abs(records - sampling.records) <= slack
        expected = f"{sampling.records:,}, give or take {RECORDS_TOLERANCE:.0%}"
    else:
        fits, expected = records >= sampling.batch_size, f"at least {sampling.batch_size:,}"
    if not fits:
        raise NoiseplanError(
            f"The dataset has {records:,} records, and the plan's {type(sampling).__name__} sampling needs "
            f"{expected}. Pass the dataset that the plan was designed for, or design a plan for this one."
        )
