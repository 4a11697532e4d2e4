"""Chooses a geometry from public facts alone: the layers' widths, the batch size and the plan's noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from noiseplan.privacy.geometry import Direction, Geometry, ShapedLayer

WIDEST_WHOLE = 1_024
"""A wider layer's moment is sketched: computing it whole would cost far more than the step."""
PROBES = 32
MOST_ENTRIES = 2**24
"""Of one step's moments. A run holds about four times as many numbers for its geometry."""
REFRESH_GROWTH = 1.5
"""Each refresh comes this many times later in the run than the last: early ones teach the most."""


@dataclass(frozen=True)
class Whitenable:
    """A trained Linear or convolution layer, as a design sees it."""

    name: str
    width: int
    known: tuple[Direction, ...] = ()
    """From public inputs. The run starts from them."""
    is_pretrained: bool = False
    """Its strong input directions then carry the signal, and damping them costs accuracy."""


@dataclass(frozen=True)
class GeometryRule:
    """One rule for every task. The defaults are from the search in benchmarks/accuracy/README.md."""

    spent: float = 0.075
    """The part of the run's budget that pays for moments."""
    window: float = 0.25
    """The part of the run, from its start, in which they are released."""
    damping: float = 1.0
    faintest: float = 0.5
    """A layer is measured if a direction with this part of its moment would show, as a mean input's does."""
    measures_known: bool = True
    """Whether a layer is still measured if public inputs gave it directions. If not, they set the damping."""

    def choose(
        self, layers: Sequence[Whitenable], multipliers: NDArray[np.float64], batch_size: int
    ) -> Geometry | None:
        """`layers` are all the model's whitenable ones, in order. None if nothing could be seen in any."""
        steps = math.ceil(self.window * len(multipliers))
        share, decay = self.spent / self.window, math.exp(-1.5 / steps)
        count = math.ceil(math.log(steps, REFRESH_GROWTH))
        refreshes = sorted({math.ceil(steps / REFRESH_GROWTH**back) for back in range(count + 1)})
        # The noise in the mean moment at the last refresh, if one layer had the whole share.
        precisions, fading = multipliers[:steps] ** -2, decay ** np.arange(steps)[::-1]
        deviation = math.sqrt(precisions @ fading**2 / share) / (precisions @ fading) / batch_size
        unmeasured = [
            ShapedLayer(place=place, name=each.name, width=each.width, probes=0, known=each.known)
            for place, each in enumerate(layers)
            if each.width > 1 and not each.is_pretrained
        ]
        measured = _within_memory([each for each in unmeasured if self.measures_known or not each.known])

        def edge(layers: list[ShapedLayer]) -> float:
            """The strongest direction that noise alone makes in the last, if they divide the share."""
            return float(deviation) * math.sqrt(2 * layers[-1].width * len(layers))

        if steps == len(multipliers):  # No step would be left to use what was measured.
            measured = []
        while measured and edge(measured) > self.faintest:
            measured.pop()
        chosen = {each.place: each for each in (*(each for each in unmeasured if each.known), *measured)}
        if not chosen:
            return None
        return Geometry(
            layers=tuple(chosen[place] for place in sorted(chosen)),
            shares=(share,) * steps if measured else (),
            refreshes=tuple(refreshes) if measured else (),
            damping=self._damping(unmeasured),
            decay=decay,
        )

    def _damping(self, layers: list[ShapedLayer]) -> float:
        """A dominant direction raises the mean eigenvalue, which is the damping's unit, so it is left out."""
        strongest = max((each.known[0].strength for each in layers if each.known), default=0)
        if self.measures_known or not strongest:
            return self.damping
        return self.damping * max(0.5, 2 * (1 - strongest))


ROUNDS_RULE = GeometryRule(faintest=0.8, measures_known=False)
"""Clients are few, so their moments are noisy, and public inputs show far more than those do."""


def _within_memory(layers: list[ShapedLayer]) -> list[ShapedLayer]:
    """With their probes, narrowest first. The widest are sketched, then left out, until the moments fit."""
    layers = sorted(layers, key=lambda layer: layer.width)
    widths = np.array([layer.width for layer in layers], dtype=np.int64)
    probes = np.where(widths > WIDEST_WHOLE, PROBES, widths)
    for index in reversed(range(len(layers))):
        if widths @ probes > MOST_ENTRIES:
            probes[index] = min(PROBES, widths[index])
    fitting = probes[np.cumsum(widths * probes) <= MOST_ENTRIES].tolist()
    return [layer.model_copy(update={"probes": count}) for layer, count in zip(layers, fitting, strict=False)]
