"""The contract between the draw and the accountant, which tests/privacy/test_sampling.py checks.

A record is in one group for the whole run. Step t draws from group t % period alone, and takes each of its
records at most once, independently at `group_rate`. A rate of 1 claims nothing: the record may be in all of
its group's steps. `separation` is how many steps apart the noise needs a record's uses to be.
"""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from noiseplan.arguments import Count, checked
from noiseplan.errors import NoiseplanError

Indices = NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class Sampling(ABC):
    batch_size: int

    kind: ClassVar[str]  # its name in plan files and flags
    adjacency: ClassVar[str]
    unit_charge: ClassVar[float] = 0.5  # a step's zCDP charge is unit_charge / sigma**2
    is_amplified: ClassVar[bool] = False  # the price counts on secret batches, which zCDP cannot express
    size_is_secret: ClassVar[bool] = False  # nothing but the noisy sum may depend on a batch's size
    repeats_batches: ClassVar[bool] = False  # a step takes its whole group

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            object.__setattr__(self, name, checked(name, size, Count))

    def as_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **asdict(self)}

    @property
    def max_separation(self) -> int:
        return 1

    @abstractmethod
    def period(self, separation: int = 1) -> int:
        """The number of groups. Refuses a separation that this sampling cannot keep."""

    def group_rate(self, separation: int = 1) -> float:
        return 1.0

    def size_law(self) -> tuple[int, float]:
        """The trials and the chance of a batch's binomial size."""
        return self.batch_size, 1

    @abstractmethod
    def dataset_sizes(self) -> tuple[float, float, str]:
        """The fewest and the most records that it can draw from, and the same in words."""

    def assign(self, records: int, separation: int, stream: Generator) -> Indices:
        """What is drawn once and saved in checkpoints. Empty if all records form one group."""
        return np.zeros(0, np.int64)

    def could_assign(self, saved: np.ndarray, records: int, separation: int) -> bool:
        return saved.shape == (0,)

    def groups(self, assignment: Indices, separation: int) -> Indices | list[Indices]:
        """Each group's records, where the assignment is not empty."""
        return []

    @abstractmethod
    def draw(self, group_size: int, separation: int, stream: Generator) -> Indices:
        """A step's batch, as positions in its group."""

    @abstractmethod
    def assumption(self, separation: int, unit: str, batch: str, step: str) -> str:
        """What the certificate says of the draw, in these words for a record, a batch and a step."""

    @abstractmethod
    def summary(self, unit: str) -> str:
        """A phrase for reports."""


@dataclass(frozen=True, kw_only=True)
class FromRecords(Sampling):
    records: int

    def __post_init__(self) -> None:
        super().__post_init__()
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
    def max_separation(self) -> int:
        return self.records // self.batch_size
