"""Where a plan spends: which layers are whitened, and what share of each step pays for their moments.

In a step with share a, a record gives sqrt(1 - a) times its clipped gradient and, for each of L layers,
sqrt(a / L) clips times a moment of norm at most 1. That is one clip in all, so no accountant hears of it.
docs/certificate.md has the proof.
"""

import math
from typing import Annotated, Self

from pydantic import Field, model_validator

from noiseplan.privacy.notes import Record

MAX_MOMENT_ENTRIES = 2**28


class ShapedLayer(Record):
    place: int = Field(ge=0)
    """Among the model's trained Linear and convolution layers."""
    name: str
    """For people. Training goes by the place, so that wrapping a model changes nothing."""
    width: int = Field(ge=1)
    """The inputs to one output unit, and one more if the bias is trained."""
    probes: int = Field(ge=1)
    """The columns of the released moment. Fewer than `width` make it a sketch."""


class Geometry(Record):
    layers: tuple[ShapedLayer, ...] = Field(min_length=1, strict=False)
    shares: tuple[Annotated[float, Field(ge=0, lt=1)], ...] = Field(strict=False)
    """Of the first steps' squared clip. Later steps give none."""
    refreshes: tuple[int, ...] = Field(strict=False)
    """The whitening is computed again when this many steps have been taken."""
    damping: float = Field(gt=0)
    """Added to each eigenvalue, in units of the mean one."""
    decay: float = Field(gt=0, le=1)
    """What a step leaves of the earlier moments' weight."""

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if len({layer.place for layer in self.layers}) < len(self.layers):
            raise ValueError("a layer appears twice")
        if any(layer.probes > layer.width for layer in self.layers) or self.entries > MAX_MOMENT_ENTRIES:
            raise ValueError(
                f"a layer has more probes than width, or they pass {MAX_MOMENT_ENTRIES:,} entries"
            )
        return self

    @property
    def entries(self) -> int:
        """Of one step's moments."""
        return sum(layer.width * layer.probes for layer in self.layers)

    def share(self, step: int) -> float:
        return self.shares[step] if step < len(self.shares) else 0.0

    def gradient_scale(self, step: int) -> float:
        return math.sqrt(1 - self.share(step))

    def moment_scale(self, step: int) -> float:
        """In clips."""
        return math.sqrt(self.share(step) / len(self.layers))

    def identity(self) -> str:
        """For the plan's fingerprint, so it can never change."""
        layers = [(layer.place, layer.width, layer.probes) for layer in self.layers]
        numbers = [(float(number) + 0.0).hex() for number in (self.damping, self.decay, *self.shares)]
        return f"geometry {layers} {list(self.refreshes)} {' '.join(numbers)}\n"
