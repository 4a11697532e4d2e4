"""How batches are drawn, which decides the adjacency and the price of a step. See docs/sampling.md."""

from dataclasses import dataclass
from typing import ClassVar

from noiseplan.errors import NoiseplanError
from noiseplan.privacy import checks

MAX_POISSON_BANDS = 10_000


@dataclass(frozen=True, kw_only=True)
class AnyBatches:
    """Any batches chosen without looking at the data. Every step is charged to every record."""

    batch_size: int

    adjacency: ClassVar[str] = "replace-one"
    unit_charge: ClassVar[float] = 2.0  # a step's zCDP charge is unit_charge / sigma**2

    def __post_init__(self) -> None:
        object.__setattr__(self, "batch_size", checks.count("batch_size", self.batch_size))

    @property
    def max_bands(self) -> int:
        return 1

    def period(self, bands: int = 1) -> int:
        """Steps t and t + period can use the same record."""
        if checks.count("bands", bands) > 1:
            raise NoiseplanError(
                f"Correlated noise with {bands} bands needs a separation of {bands} steps between the uses "
                "of a record, and AnyBatches may use one in every step. "
                "Use FixedOrder or Poisson, or one band."
            )
        return 1


@dataclass(frozen=True, kw_only=True)
class _FromRecords:
    batch_size: int
    records: int

    unit_charge: ClassVar[float] = 0.5

    def __post_init__(self) -> None:
        for name in ("batch_size", "records"):
            object.__setattr__(self, name, checks.count(name, getattr(self, name)))
        if self.batch_size > self.records:
            raise NoiseplanError(
                f"batch_size {self.batch_size:,} is more than the {self.records:,} records. "
                "Use a smaller batch."
            )
        if self.records > self.batch_size * 10**15:
            raise NoiseplanError(
                "A batch must be at least 1e-15 of the records. Check batch_size and records."
            )

    @property
    def max_bands(self) -> int:
        return self.records // self.batch_size


@dataclass(frozen=True, kw_only=True)
class FixedOrder(_FromRecords):
    """One shuffle, then the same `records // batch_size` full batches in the same order every epoch."""

    adjacency: ClassVar[str] = "zero-out"

    def period(self, bands: int = 1) -> int:
        """Steps t and t + period can use the same record."""
        if checks.count("bands", bands) > self.max_bands:
            raise NoiseplanError(
                f"Correlated noise with {bands} bands needs a separation of {bands} steps between the uses "
                f"of a record, and an epoch has only {self.max_bands}. Use fewer bands or smaller batches."
            )
        return self.max_bands


@dataclass(frozen=True, kw_only=True)
class Poisson(_FromRecords):
    """Each record joins each batch independently; `batch_size` is the expected size.

    With b bands, each record is put in one of b groups, and step t samples group t % b at `b * rate`.
    """

    adjacency: ClassVar[str] = "add-remove"

    @property
    def rate(self) -> float:
        return self.batch_size / self.records

    def period(self, bands: int = 1) -> int:
        """Steps t and t + period can use the same record."""
        if checks.count("bands", bands) > self.max_bands:
            raise NoiseplanError(
                f"A separation of {bands} bands leaves groups too small to fill a batch of "
                f"{self.batch_size:,} from {self.records:,} records. "
                f"Use at most {self.max_bands} bands, or smaller batches."
            )
        if bands > MAX_POISSON_BANDS:
            raise NoiseplanError(
                f"Poisson sampling is certified for up to {MAX_POISSON_BANDS:,} bands. Use fewer."
            )
        return int(bands)


Sampling = AnyBatches | FixedOrder | Poisson


def check_sampling(sampling: Sampling) -> None:
    if not isinstance(sampling, Sampling):
        raise NoiseplanError(
            f"sampling must be Poisson(...), FixedOrder(...) or AnyBatches(...), not {sampling!r}."
        )
