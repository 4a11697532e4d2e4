"""Cuts a step's batch into physical batches. Their number comes from the plan alone, as loops show it."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import binom

from noiseplan.privacy.sampling.base import Indices, Sampling

RARELY = 1e-6
"""The chance that a step's parts are larger than was asked for."""


@dataclass(frozen=True)
class Cut:
    count: int

    @classmethod
    def within(cls, max_rows: int | None, sampling: Sampling, ranks: int) -> "Cut":
        most_rows = sampling.batch_size / ranks
        if max_rows and sampling.size_is_secret:
            most_records, rate = sampling.dataset_sizes()[1], sampling.size_law()[1]
            most_rows = binom.isf(RARELY, np.ceil(most_records / ranks), rate)
        return cls(max(1, int(np.ceil(most_rows / max_rows))) if max_rows else 1)

    def parts(self, indices: Indices) -> list[Indices]:
        """Evenly, so that a part is empty only if the batch has fewer records than parts."""
        return np.array_split(indices, self.count)
