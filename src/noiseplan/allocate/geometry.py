"""Chooses a geometry from public facts alone: the layers' widths, the batch size and the plan's noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from noiseplan.allocate.response import Array
from noiseplan.privacy.geometry import Geometry, ShapedLayer

WIDEST_WHOLE = 1_024
"""A wider layer's moment is sketched: computing it whole would cost far more than the step."""
PROBES = 32
MOST_ENTRIES = 2**24
"""Of one step's moments. A run holds about four times as many numbers for its geometry."""
REFRESH_GROWTH = 1.5
"""Each refresh comes this many times later in the run than the last: early ones teach the most."""


@dataclass(frozen=True)
class GeometryRule:
    """One rule for every task. The defaults are from the search in docs/accuracy.md."""

    spent: float = 0.075
    """The part of the run's budget that pays for moments."""
    window: float = 0.25
    """The part of the run, from its start, in which they are released."""
    damping: float = 1.0
    faintest: float = 0.15
    """A layer is shaped only if a direction with this part of its moment would stand out from the noise."""

    def choose(
        self, widths: Sequence[tuple[str, int]], multipliers: Array, batch_size: int
    ) -> Geometry | None:
        """`widths` names the model's shapeable layers, in order. None if nothing could be seen in any."""
        steps = math.ceil(self.window * len(multipliers))
        share, decay = self.spent / self.window, math.exp(-1.5 / steps)
        count = math.ceil(math.log(steps, REFRESH_GROWTH))
        refreshes = sorted({math.ceil(steps / REFRESH_GROWTH**back) for back in range(count + 1)})
        # The noise in the mean moment at the last refresh, if one layer had the whole share.
        precisions, fading = multipliers[:steps] ** -2, decay ** np.arange(steps)[::-1]
        deviation = math.sqrt(precisions @ fading**2 / share) / (precisions @ fading) / batch_size
        layers = _within_memory(
            [
                ShapedLayer(
                    place=place, name=name, width=width, probes=PROBES if width > WIDEST_WHOLE else width
                )
                for place, (name, width) in enumerate(widths)
                if width > 1
            ]
        )
        # Each layer that joins leaves less for the others, so the widest go first.
        while layers and deviation * math.sqrt(2 * layers[-1].width * len(layers)) > self.faintest:
            layers.pop()
        if not layers or steps == len(multipliers) == 1:
            return None
        return Geometry(
            layers=tuple(sorted(layers, key=lambda layer: layer.place)),
            shares=(share,) * steps,
            refreshes=tuple(refreshes),
            damping=self.damping,
            decay=decay,
        )


def _within_memory(layers: list[ShapedLayer]) -> list[ShapedLayer]:
    """Narrowest first. The widest are sketched, and then left out, until the moments fit."""
    layers = sorted(layers, key=lambda layer: layer.width)
    for index in reversed(range(len(layers))):
        if sum(layer.width * layer.probes for layer in layers) > MOST_ENTRIES:
            layers[index] = layers[index].model_copy(update={"probes": min(PROBES, layers[index].width)})
    sizes = np.cumsum([layer.width * layer.probes for layer in layers])
    return layers[: int((sizes <= MOST_ENTRIES).sum())]
