"""Where a plan spends: which layers are whitened, and what share of each step pays for their moments.

In a step with share a, a record gives sqrt(1 - a) times its clipped gradient and, for each of L layers,
sqrt(a / L) clips times a moment of norm at most 1. That is one clip in all, so no accountant hears of it.
docs/certificate.md has the proof.
"""

import math
from typing import Annotated, Self, TypeVar

from pydantic import BeforeValidator, Field, model_validator

from noiseplan.privacy.checks import Floats
from noiseplan.privacy.notes import Record

MAX_MOMENT_ENTRIES = 2**28

_Item = TypeVar("_Item")
# A file holds lists, and a plan that can be hashed holds tuples.
_Items = Annotated[tuple[_Item, ...], BeforeValidator(lambda x: tuple(x) if isinstance(x, list) else x)]


class Direction(Record):
    strength: float = Field(gt=0, le=1)
    """Its part of the moment's trace."""
    vector: _Items[Annotated[float, Field(ge=-1, le=1)]]


class ShapedLayer(Record):
    place: int = Field(ge=0)
    """Among the model's trained Linear and convolution layers."""
    name: str
    """For people. Training goes by the place, so that wrapping a model changes nothing."""
    width: int = Field(ge=1)
    """The inputs to one output unit, and one more if the bias is trained."""
    probes: int = Field(ge=0)
    """The columns of the released moment. Fewer than `width` make it a sketch, and none release nothing."""
    known: _Items[Direction] = Field(default=(), repr=False)
    """The strong directions of public inputs, which the whitening starts from."""


class Geometry(Record):
    layers: _Items[ShapedLayer] = Field(min_length=1)
    shares: _Items[Annotated[float, Field(ge=0, lt=1)]]
    """Of the first steps' squared clip. Later steps give none."""
    refreshes: _Items[int]
    """The whitening is computed again when this many steps have been taken."""
    damping: float = Field(gt=0)
    """Added to each eigenvalue, in units of the mean one."""
    decay: float = Field(gt=0, le=1)
    """What a step leaves of the earlier moments' weight."""

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if len({layer.place for layer in self.layers}) < len(self.layers):
            raise ValueError("a layer appears twice")
        for layer in self.layers:
            if layer.probes > layer.width or any(len(each.vector) != layer.width for each in layer.known):
                raise ValueError(f"the probes or directions of {layer.name!r} do not fit its width")
        if self.entries > MAX_MOMENT_ENTRIES:
            raise ValueError(f"the moments pass {MAX_MOMENT_ENTRIES:,} entries")
        if any(self.shares) and not self.entries:
            raise ValueError("it pays for moments, and no layer releases any")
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
        return math.sqrt(self.share(step) / max(1, sum(layer.probes > 0 for layer in self.layers)))

    def identity(self) -> str:
        """For the plan's fingerprint, so it can never change."""
        layers = [(layer.place, layer.width, layer.probes, len(layer.known)) for layer in self.layers]
        known = [x for layer in self.layers for each in layer.known for x in (each.strength, *each.vector)]
        numbers = [(float(x) + 0.0).hex() for x in (self.damping, self.decay, *self.shares, *known)]
        return f"geometry {layers} {list(self.refreshes)} {' '.join(numbers)}\n"

    def summary(self, charges: Floats) -> str:
        """Where and when a plan with these charges spends on its geometry, in words."""
        count, known = len(self.layers), sum(bool(layer.known) for layer in self.layers)
        words = f"The strong input directions of {count} layer{'s' * (count > 1)} are damped before clipping."
        if known:
            words += f" Public inputs gave them for {'it' if count == 1 else known}."
        if any(self.shares):
            spent = sum(a * b for a, b in zip(self.shares, charges, strict=False)) / charges.sum()
            steps = min(len(self.shares), len(charges))
            words += f" The run measures them in its first {steps:,} steps, for {spent:.1%} of the charges."
        return words
