"""Settings of a design that most users leave alone."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from noiseplan.arguments import Count, Must, validated


@validated()
@dataclass(frozen=True, kw_only=True)
class Options:
    """How hard a design works, and within what limits. None lets the design choose.

    >>> from noiseplan import Budget, Linear, design
    >>> design(Linear([0, 1]), Budget(rho=1), options=Options(paths=4, memory=2**30)).steps
    2

    Args:
        paths: Simulated noise paths behind each estimate. If set, "auto" runs them all, however costly.
        fresh_paths: Whether "pb-amd" draws new paths at each update.
        batch_size: Public records in a simulated step.
        bands: The bands of a correlated plan.
        memory: Bytes that the simulation may use.
        noise_memory: Bytes that training may use to remember earlier noise, which limits the bands.
        distributed: Whether processes started by torchrun share the work. If so, all must call `design`.
        geometry: Whether "auto" may clip and add noise in a geometry that suits each layer's inputs.

    Raises:
        NoiseplanError: An argument is of the wrong type, or out of range.
    """

    paths: Annotated[int, Field(ge=1, le=100_000), Must("an integer from 1 to 100,000")] | None = None
    fresh_paths: bool = False
    batch_size: Count | None = None
    bands: Count | None = None
    memory: Count = 2**31
    noise_memory: Count = 2**30
    distributed: bool = True
    geometry: bool = True
