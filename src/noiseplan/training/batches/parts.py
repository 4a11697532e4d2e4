"""Cuts a step's batch into physical batches."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import binom

from noiseplan.privacy.sampling.base import Indices, Sampling

RARELY = 1e-6


@dataclass(frozen=True)
class Cut:
    max_rows: int | None = None
    count: int | None = None
    """The parts of every step, for a loop that counts them. Otherwise a step has as few as it can."""

    def parts(self, indices: Indices) -> list[Indices]:
        needed = max(1, -(-len(indices) // self.max_rows)) if self.max_rows else 1
        parts = np.array_split(indices, min(needed, self.count or needed))
        return parts + [indices[:0]] * ((self.count or needed) - len(parts))

    def counted(self, sampling: Sampling, ranks: int) -> "Cut":
        """With a count that comes from the plan alone, since a batch's size can be private."""
        if self.count or not self.max_rows:
            return Cut(self.max_rows, self.count or 1)
        most_rows = sampling.batch_size / ranks
        if sampling.size_is_secret:
            most_records, rate = sampling.dataset_sizes()[1], sampling.size_law()[1]
            most_rows = binom.isf(RARELY, np.ceil(most_records / ranks), rate)
        return Cut(self.max_rows, max(1, int(np.ceil(most_rows / self.max_rows))))
