"""Settings of a design that most users leave alone."""

from dataclasses import dataclass

from noiseplan.errors import NoiseplanError
from noiseplan.privacy import checks

MAX_PATHS = 100_000


@dataclass(frozen=True, kw_only=True)
class Options:
    """How hard a design works, and within what limits. None lets the design choose."""

    paths: int | None = None
    """Simulated noise paths in each sweep."""
    fresh_paths: bool = False
    """Whether "pb-amd" draws new paths at each update."""
    batch_size: int | None = None
    """Public records in a simulated step."""
    bands: int | None = None
    """The bands of a correlated plan."""
    memory: int = 2**31
    """Bytes that the simulation may use."""
    noise_memory: int = 2**30
    """Bytes that training may use to remember earlier noise, which limits the bands."""
    distributed: bool = True
    """Whether processes started by torchrun share the work. If so, all of them must call `design`."""

    def __post_init__(self) -> None:
        for name in ("paths", "batch_size", "bands", "memory", "noise_memory"):
            if getattr(self, name) is not None or name.endswith("memory"):
                object.__setattr__(self, name, checks.count(name, getattr(self, name)))
        if self.paths and self.paths > MAX_PATHS:
            raise NoiseplanError(f"paths may be up to {MAX_PATHS:,}, and is {self.paths:,}.")
