from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from noiseplan.arguments import Count, checked
from noiseplan.errors import NoiseplanError
from noiseplan.privacy.sampling.base import FromRecords, Indices

MAX_GROUPS = 10_000
RECORDS_TOLERANCE = 0.25  # `records` may be a rounded or noised count. Further off, it is another dataset.


@dataclass(frozen=True, kw_only=True)
class Poisson(FromRecords):
    """Each of about `records` records joins each batch independently; `batch_size` is the expected size.

    With b bands, each record is put in one of b groups, and step t samples group t % b at `b * rate`.

    Raises:
        NoiseplanError: Unless both are integers, with 1 <= batch_size <= records.

    >>> from noiseplan import certify
    >>> round(certify([2.0] * 8, Poisson(batch_size=10, records=40), delta=1e-5).epsilon, 1)
    1.8
    """

    kind, adjacency = "poisson", "add-remove"
    is_amplified = size_is_secret = True

    @property
    def rate(self) -> float:
        return self.group_rate()

    def period(self, separation: int = 1) -> int:
        if checked("bands", separation, Count) > self.max_separation:
            raise NoiseplanError(
                f"A separation of {separation} bands leaves groups too small to fill a batch of "
                f"{self.batch_size:,} from {self.records:,} records. "
                f"Use at most {self.max_separation} bands, or smaller batches."
            )
        if separation > MAX_GROUPS:
            raise NoiseplanError(f"Poisson sampling is certified for up to {MAX_GROUPS:,} bands. Use fewer.")
        return int(separation)

    def group_rate(self, separation: int = 1) -> float:
        return separation * self.batch_size / self.records

    def size_law(self) -> tuple[int, float]:
        return self.records, self.rate

    def dataset_sizes(self) -> tuple[float, float, str]:
        slack = max(RECORDS_TOLERANCE * self.records, 1)
        in_words = f"{self.records:,}, give or take {RECORDS_TOLERANCE:.0%}"
        return max(self.records - slack, 1), self.records + slack, in_words

    def assign(self, records: int, separation: int, stream: Generator) -> Indices:
        return stream.integers(separation, size=records if separation > 1 else 0)

    def could_assign(self, saved: np.ndarray, records: int, separation: int) -> bool:
        length = records if separation > 1 else 0
        return saved.shape == (length,) and set(np.unique(saved)) <= set(range(separation))

    def groups(self, assignment: Indices, separation: int) -> list[Indices]:
        ends = np.cumsum(np.bincount(assignment, minlength=separation))
        return np.split(np.argsort(assignment, kind="stable"), ends[:-1])

    def draw(self, group_size: int, separation: int, stream: Generator) -> Indices:
        # A binomial count, then a uniform subset: the law of one coin for each record, at a batch's cost.
        count = stream.binomial(group_size, self.group_rate(separation))
        return stream.choice(group_size, count, replace=False)

    def assumption(self, separation: int, unit: str, batch: str, step: str) -> str:
        coin = f"independently and in secret, with probability {self.group_rate(separation):.6g}"
        if separation == 1:
            return f"Each {unit} joins each {batch} {coin}."
        return (
            f"Each {unit} is put independently in one of {separation:,} groups. {step.title()}s visit the "
            f"groups in turn, and take each {unit} of the group {coin}."
        )

    def summary(self, unit: str) -> str:
        return f"Poisson batches of about {self.batch_size:,} from {self.records:,} {unit}s"
