"""Settings of a design that most users leave alone."""

from dataclasses import dataclass

from noiseplan.errors import NoiseplanError
from noiseplan.privacy import checks

MAX_PATHS = 100_000


@dataclass(frozen=True, kw_only=True)
class Options:
    """How hard a design works, and within what limits. None lets the design choose.

    >>> from noiseplan import Budget, Linear, design
    >>> design(Linear([0, 1]), Budget(rho=1), options=Options(paths=4, memory=2**30)).steps
    2

    Args:
        paths: Simulated noise paths in each sweep. If set, "auto" compares plans in full, however costly.
        fresh_paths: Whether "pb-amd" draws new paths at each update.
        batch_size: Public records in a simulated step.
        bands: The bands of a correlated plan.
        memory: Bytes that the simulation may use.
        noise_memory: Bytes that training may use to remember earlier noise, which limits the bands.
        distributed: Whether processes started by torchrun share the work. If so, all must call `design`.
        geometry: Whether "auto" may clip and add noise in a geometry that suits each layer's inputs.

    Raises:
        NoiseplanError: A count is not a positive integer, or `paths` is over 100,000.
    """

    paths: int | None = None
    fresh_paths: bool = False
    batch_size: int | None = None
    bands: int | None = None
    memory: int = 2**31
    noise_memory: int = 2**30
    distributed: bool = True
    geometry: bool = True

    def __post_init__(self) -> None:
        for name in ("paths", "batch_size", "bands", "memory", "noise_memory"):
            if getattr(self, name) is not None or name.endswith("memory"):
                object.__setattr__(self, name, checks.count(name, getattr(self, name)))
        if not isinstance(self.geometry, bool):
            raise NoiseplanError(f"geometry must be True or False, not {self.geometry!r}.")
        if self.paths and self.paths > MAX_PATHS:
            raise NoiseplanError(f"paths may be up to {MAX_PATHS:,}, and is {self.paths:,}.")
