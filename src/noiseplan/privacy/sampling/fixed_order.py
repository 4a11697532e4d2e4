from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from noiseplan.arguments import Count, checked
from noiseplan.errors import NoiseplanError
from noiseplan.privacy.sampling.base import FromRecords, Indices


@dataclass(frozen=True, kw_only=True)
class FixedOrder(FromRecords):
    """One shuffle, then the same `records // batch_size` full batches in the same order every epoch.

    Raises:
        NoiseplanError: Unless both are integers, with 1 <= batch_size <= records.

    >>> from noiseplan import certify
    >>> certify([2.0] * 8, FixedOrder(batch_size=10, records=40)).rho  # two epochs
    0.25
    """

    kind, adjacency = "fixed-order", "zero-out"
    repeats_batches = True

    def period(self, separation: int = 1) -> int:
        if checked("bands", separation, Count) > self.max_separation:
            raise NoiseplanError(
                f"Correlated noise with {separation} bands needs a separation of {separation} steps between "
                f"the uses of a record, and an epoch has only {self.max_separation}. "
                "Use fewer bands or smaller batches."
            )
        return self.max_separation

    def dataset_sizes(self) -> tuple[float, float, str]:
        return self.records, self.records, f"exactly {self.records:,}"

    def assign(self, records: int, separation: int, stream: Generator) -> Indices:
        return stream.permutation(records)

    def could_assign(self, saved: np.ndarray, records: int, separation: int) -> bool:
        return saved.ndim == 1 and np.array_equal(np.sort(saved), np.arange(records))

    def groups(self, assignment: Indices, separation: int) -> Indices:
        return assignment[: self.period() * self.batch_size].reshape(-1, self.batch_size)

    def draw(self, group_size: int, separation: int, stream: Generator) -> Indices:
        return np.arange(group_size)

    def assumption(self, separation: int, unit: str, batch: str, step: str) -> str:
        return f"The order is fixed without looking at the data, and repeats every {self.period():,} {step}s."

    def summary(self, unit: str) -> str:
        return f"fixed-order batches of {self.batch_size:,} from {self.records:,} {unit}s"
