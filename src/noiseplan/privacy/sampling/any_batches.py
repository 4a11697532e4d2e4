import math
from dataclasses import dataclass

from numpy.random import Generator

from noiseplan.arguments import Count, checked
from noiseplan.errors import NoiseplanError
from noiseplan.privacy.sampling.base import Indices, Sampling


@dataclass(frozen=True, kw_only=True)
class AnyBatches(Sampling):
    """Any batches of `batch_size` chosen without looking at the data. Every step is charged to every record.

    Raises:
        NoiseplanError: Unless `batch_size` is an integer of at least 1.

    >>> from noiseplan import certify
    >>> certify([2.0] * 8, AnyBatches(batch_size=10)).rho
    4.0
    """

    kind, adjacency = "any-batches", "replace-one"
    unit_charge = 2.0  # a replaced record moves a sum by two clips

    def period(self, separation: int = 1) -> int:
        if checked("bands", separation, Count) > 1:
            raise NoiseplanError(
                f"Correlated noise with {separation} bands needs a separation of {separation} steps between "
                "the uses of a record, and AnyBatches may use one in every step. "
                "Use FixedOrder or Poisson, or one band."
            )
        return 1

    def dataset_sizes(self) -> tuple[float, float, str]:
        return self.batch_size, math.inf, f"at least {self.batch_size:,}"

    def draw(self, group_size: int, separation: int, stream: Generator) -> Indices:
        return stream.choice(group_size, self.batch_size, replace=False)

    def assumption(self, separation: int, unit: str, batch: str, step: str) -> str:
        batches = "Batches" if batch == "batch" else f"{batch.title()}s"
        return f"{batches} are chosen without looking at the data, and hold a {unit} at most once."

    def summary(self, unit: str) -> str:
        return f"any batches of {self.batch_size:,}"
