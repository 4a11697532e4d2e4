"""How long a recipe runs, in steps or in epochs, and how often its scheduler steps."""

from typing import Annotated, NamedTuple

from pydantic import Field

from noiseplan.arguments import Must, checked
from noiseplan.errors import NoiseplanError
from noiseplan.privacy.sampling import Sampling
from noiseplan.privacy.sampling.base import FromRecords

MAX_STEPS = 1_000_000
Steps = Annotated[int, Field(ge=1, le=MAX_STEPS), Must(f"an integer from 1 to {MAX_STEPS:,}")]


class Length(NamedTuple):
    steps: int
    epochs: int | None


def length_of(steps: int | None, epochs: int | None, sampling: Sampling, before: Length | None) -> Length:
    """`dataclasses.replace` passes on both of the counts `before`, so the one that it changed counts."""
    steps = checked("steps", steps, Steps | None)
    if before and steps is not None and epochs is not None:
        if steps == before.steps:
            steps = None
        elif epochs == before.epochs:
            epochs = None
    if (steps is None) == (epochs is None):
        raise NoiseplanError(f"Give the run's length as steps= or as epochs={', not both' * bool(epochs)}.")
    if epochs is not None:
        steps = epochs * _epoch_steps(sampling, "give steps=")
    return Length(checked("The number of steps in these epochs", steps, Steps), epochs)


def scheduler_period(interval: str, sampling: Sampling) -> int:
    """The updates between two steps of the scheduler."""
    return _epoch_steps(sampling, "restate the scheduler in steps") if interval == "epoch" else 1


def _epoch_steps(sampling: Sampling, remedy: str) -> int:
    if not isinstance(sampling, FromRecords):
        raise NoiseplanError(
            f"An epoch is records // batch_size steps, and {type(sampling).__name__} has no count of "
            f"records. Use Poisson or FixedOrder, or {remedy}."
        )
    return sampling.records // sampling.batch_size
